//! Reads a JSON request so that every complaint names the parameter at fault.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

const MAX_BODY_BYTES: usize = 8 << 20;

/// Most clients read no answer until they have sent everything, so this much is discarded to let them see the 413.
const MAX_DISCARDED_BYTES: usize = 16 * MAX_BODY_BYTES;

pub async fn read_body(body: Body) -> Result<Vec<u8>> {
    let too_large = ApiError::BodyTooLarge { limit: MAX_BODY_BYTES };
    if body.size_hint().lower() > MAX_DISCARDED_BYTES as u64 {
        return Err(too_large);
    }
    let (mut chunks, mut bytes, mut seen) = (body.into_data_stream(), Vec::new(), 0);
    while seen <= MAX_DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|error| ApiError::BadRequest(format!("the body cannot be read: {error}")))?;
        seen += chunk.len();
        if seen <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if seen > MAX_BODY_BYTES { Err(too_large) } else { Ok(bytes) }
}

/// The fields of an object that have not been taken yet. A null counts as absent.
pub struct Fields {
    /// The object's place in the request, such as `messages[0].`.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)) {
            Ok(Value::Object(map)) => Ok(Self { prefix: String::new(), map }),
            Ok(_) => Err(ApiError::BadRequest("the body must be a JSON object".into())),
            Err(error) => Err(ApiError::BadRequest(format!("the body is not valid JSON in UTF-8: {error}"))),
        }
    }

    /// Opens `value`, which was found in this object under `name`.
    pub fn nested(&self, name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { prefix: format!("{}{name}.", self.prefix), map }),
            _ => Err(self.invalid(name, "must be an object")),
        }
    }

    pub fn invalid(&self, name: &str, problem: impl Into<String>) -> ApiError {
        ApiError::parameter(format!("{}{name}", self.prefix), problem)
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

    pub fn string(&mut self, name: &str) -> Result<Option<String>> {
        self.read(name, "a string", |value| value.as_str().map(String::from))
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
                return Err(ApiError::Unsupported(format!("{}{name}", self.prefix)));
            }
        }
        Ok(())
    }
}
