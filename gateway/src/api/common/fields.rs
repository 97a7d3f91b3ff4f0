//! Reads a JSON request so that every complaint names the parameter at fault.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::body::{Body, Bytes, to_bytes};
use serde_json::{Map, Value};

use super::{media, misspelt};
use crate::error::{ApiError, Result};
use crate::json::{JsonReader, restore_numbers};

/// Of a body, beside the data of its images.
const MAX_TEXT_BYTES: usize = 8 << 20;

/// The guards have received all of it, within their limits.
pub async fn read_body(body: Body) -> Result<Bytes> {
    to_bytes(body, usize::MAX).await.map_err(|error| ApiError::Internal(error.to_string()))
}

/// The fields of an object that have not been taken yet. A null counts as absent.
pub struct Fields {
    /// The object's place in the request, such as `messages[0].`.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let parsed = JsonReader::default().body(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        if body.len() > MAX_TEXT_BYTES && body.len() > MAX_TEXT_BYTES + parsed.as_ref().map_or(0, media::image_bytes) {
            return Err(ApiError::BodyTooLarge { limit: MAX_TEXT_BYTES });
        }
        match parsed {
            Ok(Value::Object(map)) => Ok(Self { prefix: String::new(), map }),
            Ok(_) => Err(ApiError::BadRequest("the body must be a JSON object".into())),
            Err(problem) => Err(ApiError::BadRequest(format!("the body {problem}"))),
        }
    }

    /// Opens `value`, which was found in this object under `name`.
    pub fn nested(&self, name: &str, value: Value) -> Result<Self> {
        let Value::Object(map) = value else { return Err(self.invalid(name, "must be an object")) };
        let prefix = format!("{}{name}.", self.prefix);
        let mut nested = Self { prefix: prefix.clone(), map };
        misspelt::check_nested(prefix.split(['.', '[']).next().unwrap_or_default(), &mut nested)?;
        Ok(nested)
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let value = self.take(from);
        self.map.extend(value.map(|value| (to.into(), value)));
    }

    /// Where the object is in the request.
    pub fn place(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    pub fn invalid(&self, name: &str, problem: impl Into<String>) -> ApiError {
        ApiError::parameter(format!("{}{name}", self.prefix), problem)
    }

    pub fn unsupported(&self, name: &str) -> ApiError {
        ApiError::Unsupported(format!("{}{name}", self.prefix))
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name).filter(|value| !value.is_null())
    }

    /// The names of the fields that are present.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.map.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.as_str())
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.map.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn rest(self) -> Map<String, Value> {
        self.map
    }

    pub fn object(&mut self, name: &str) -> Result<Self> {
        let value = self.take(name).unwrap_or_else(|| Map::new().into());
        self.nested(name, value)
    }

    /// An absent array counts as empty.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let taken = self.take(name);
        let open = |(index, value)| self.nested(&format!("{name}[{index}]"), value);
        match taken {
            None => Ok(Vec::new()),
            Some(Value::Array(values)) => values.into_iter().enumerate().map(open).collect(),
            Some(_) => Err(self.invalid(name, "must be an array")),
        }
    }

    /// The same in the history, where whatever is no object counts as absent.
    pub fn history_objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let values = match self.take(name) {
            Some(Value::Array(values)) => values,
            other => other.into_iter().collect(),
        };
        let objects = values.into_iter().enumerate().filter(|(_, value)| value.is_object());
        objects.map(|(index, value)| self.nested(&format!("{name}[{index}]"), value)).collect()
    }

    pub fn schema(&mut self, name: &str) -> Result<Option<Value>> {
        // A message may define a tool, whose bounds have to be numbers.
        let plain = |schema: &Value| restore_numbers(schema.to_string()).parse().ok().filter(Value::is_object);
        self.read(name, "a JSON schema, as an object", plain)
    }

    pub fn string(&mut self, name: &str) -> Result<Option<String>> {
        self.read(name, "a string", |value| value.as_str().map(String::from))
    }

    /// A string or a number of the history, where any other value counts as absent.
    pub fn text(&mut self, name: &str) -> Option<String> {
        match self.take(name)? {
            Value::String(text) => Some(text),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }

    pub fn required_string(&mut self, name: &str) -> Result<String> {
        self.string(name)?.ok_or_else(|| self.invalid(name, "must be a string"))
    }

    pub fn word(&mut self, name: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        words.iter().find(|word| value == **word).map(|word| Some(*word)).ok_or_else(|| self.not_among(name, words))
    }

    pub fn required_word(&mut self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        self.word(name, words)?.ok_or_else(|| self.not_among(name, words))
    }

    fn not_among(&self, name: &str, words: &[&str]) -> ApiError {
        self.invalid(name, format!("must be {}", alternatives(words)))
    }

    /// Complains of a field that is absent.
    pub fn require(&self, name: &str) -> Result<()> {
        self.peek(name).map(drop).ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn boolean(&mut self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.boolean(name)?.unwrap_or(false))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.read(name, expected, |value| value.as_f64().filter(|number| range.contains(number)).map(|n| n as f32))
    }

    /// A value beyond `u32` saturates, and so does a negative one.
    pub fn count(&mut self, name: &str, range: RangeInclusive<i64>) -> Result<Option<u32>> {
        let expected = match range.clone().into_inner() {
            (least, i64::MAX) => format!("an integer of at least {least}"),
            (least, most) => format!("an integer from {least} to {most}"),
        };
        let whole = |value: &Value| value.as_f64().filter(|n| n.fract() == 0.0 && range.contains(&(*n as i64)));
        self.read(name, expected, |value| whole(value).map(|number| number as u32))
    }

    pub fn read<T>(
        &mut self,
        name: &str,
        expected: impl Display,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        convert(&value).map(Some).ok_or_else(|| self.invalid(name, format!("must be {expected}")))
    }

    /// Refuses each named parameter, unless it has one of the values, written as JSON, at which it changes nothing.
    pub fn refuse(&mut self, parameters: &[(&str, &[&str])]) -> Result<()> {
        for (name, neutral) in parameters {
            let Some(value) = self.take(name) else { continue };
            let same = |other: Value| other == value || other.is_number() && other.as_f64() == value.as_f64();
            if !neutral.iter().any(|json| json.parse().is_ok_and(same)) {
                return Err(self.unsupported(name));
            }
        }
        Ok(())
    }
}

fn alternatives(words: &[&str]) -> String {
    match words {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}
