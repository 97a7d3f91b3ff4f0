//! Typed access to a JSON settings file.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, files};

/// Far above any model's sizes, yet small enough that a product of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;

const CONFIG: &str = "config.json";
/// Each `model_type` that only sets a vision tower beside a language model of another type, and that type's default.
const WRAPPERS: [(&str, &str); 4] =
    [("mistral3", "mistral"), ("kimi_k25", "deepseek_v3"), ("idefics3", "llama"), ("smolvlm", "llama")];

/// A JSON object whose errors name the file, the key and the value. A null counts as absent.
#[derive(Debug, Clone)]
pub struct Settings {
    file: PathBuf,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn new(file: &Path, values: Map<String, Value>) -> Self {
        Self { file: file.to_owned(), prefix: String::new(), values }
    }

    pub(crate) fn read(file: &Path) -> Result<Self> {
        let text = files::read_text(file)?;
        let text = if file.ends_with(CONFIG) { quote_infinities(&text) } else { text };
        Ok(Self::new(file, files::parse_json(file, &text)?))
    }

    /// The language model's, from a folder's `config.json`.
    pub(crate) fn of_model(folder: &Path) -> Result<Self> {
        Self::read(&folder.join(CONFIG))?.into_text_model()
    }

    /// Like [`Self::read`], with no settings for a file that is not there.
    pub(crate) fn read_optional(file: &Path) -> Result<Self> {
        if files::is_listed(file) {
            return Self::read(file);
        }
        Ok(Self::new(file, Map::new()))
    }

    /// Descends into a multimodal config's `text_config`, keeping the outer settings that concern the text model.
    pub(crate) fn into_text_model(self) -> Result<Self> {
        let Some(mut text) = self.section("text_config")? else { return Ok(self) };
        for key in ["model_type", "quantization_config", "tie_word_embeddings", "eos_token_id"] {
            let merged = match (self.value(key), text.value(key)) {
                (None, _) => continue,
                (Some(outer), inner) if let Some((_, wrapped)) = WRAPPERS.iter().find(|(name, _)| outer == name) => {
                    inner.cloned().unwrap_or_else(|| (*wrapped).into())
                }
                (Some(Value::Bool(outer)), Some(Value::Bool(inner))) => Value::Bool(*outer || *inner),
                (Some(outer), Some(inner)) if key == "eos_token_id" => {
                    one_or_many(inner).iter().chain(one_or_many(outer)).cloned().collect()
                }
                (Some(outer), _) => outer.clone(),
            };
            text.values.insert(key.into(), merged);
        }
        // Keys now come from two levels, so errors name them bare.
        text.prefix.clear();
        Ok(text)
    }

    /// These settings, with those of one of their sections for the keys that they lack.
    pub(crate) fn with_section(mut self, key: &str) -> Result<Self> {
        for (key, value) in self.section(key)?.into_iter().flat_map(|section| section.values) {
            if self.value(&key).is_none() {
                self.values.insert(key, value);
            }
        }
        Ok(self)
    }

    /// The settings of the JSON text under a key, or none if it is absent.
    pub(crate) fn embedded(&self, key: &str) -> Result<Self> {
        let text = self.get::<String>(key)?;
        let values = serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| self.refuse(key, error))?;
        Ok(Self { file: self.file.clone(), prefix: format!("{}{key}.", self.prefix), values })
    }

    /// These settings, with those of a JSON object for the keys that they lack. A null is kept, since it can switch
    /// something off, unless a whole section would take its place.
    pub fn with_defaults(&self, defaults: &str) -> Result<Self> {
        let mut settings = self.clone();
        for (key, default) in files::parse_json::<Map<String, Value>>(&self.file, defaults)? {
            if self.values.get(&key).is_none_or(|value| value.is_null() && default.is_object()) {
                settings.values.insert(key, default);
            }
        }
        Ok(settings)
    }

    /// These settings, with one set or replaced.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.values.insert(key.into(), value.into());
        self
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter()
    }

    pub(crate) fn values_mut(&mut self) -> &mut Map<String, Value> {
        &mut self.values
    }

    pub fn to_json(&self) -> String {
        Value::Object(self.values.clone()).to_string()
    }

    /// The object under a key, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let values = self.get::<Map<String, Value>>(key)?.filter(|values| !values.is_empty());
        Ok(values.map(|values| Self { file: self.file.clone(), prefix: format!("{}{key}.", self.prefix), values }))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.value(key).map(|value| T::deserialize(value).map_err(|error| self.refuse(key, error))).transpose()
    }

    /// A switch that is off unless set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A count or a width, which is required unless it has a default.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let fits = |size: &f64| size.fract() == 0.0 && (1.0..=MAX_SIZE as f64).contains(size);
        let size = self.value(key).map_or(default.map(|size| size as f64), Value::as_f64).filter(fits);
        size.map(|size| size as usize)
            .ok_or_else(|| self.refuse(key, format_args!("it must be a whole number from 1 to {MAX_SIZE}")))
    }

    /// A number above zero that f32 can hold, which is required unless it has a default.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let fits = |number: &f64| *number > 0.0 && (*number as f32).is_normal();
        let number = self.value(key).map_or(default, Value::as_f64).filter(fits);
        number.ok_or_else(|| self.refuse(key, "it must be a positive number within the range of float32"))
    }

    /// Refuses a setting that is present with any value but the supported ones.
    pub fn only<T: Clone + Into<Value>>(&self, key: &str, supported: &[T]) -> Result<()> {
        let supported: Vec<Value> = supported.iter().cloned().map(Into::into).collect();
        if self.value(key).is_none_or(|value| supported.contains(value)) {
            return Ok(());
        }
        let supported: Vec<String> = supported.iter().map(Value::to_string).collect();
        Err(self.refuse(key, format_args!("only {} is supported", supported.join(" or "))))
    }

    /// Refuses settings that are not implemented, unless they are empty or have one of their neutral values. A switch
    /// counts as 0 or 1, and a list of a setting that has neutral values as one for each layer.
    pub fn expect_neutral(&self, settings: &[(&str, &[f64])]) -> Result<()> {
        for &(key, neutral) in settings {
            let is_neutral = |value: &Value| match value {
                Value::Object(members) => members.is_empty(),
                _ => value.as_f64().or(value.as_bool().map(f64::from)).is_some_and(|it| neutral.contains(&it)),
            };
            if self.value(key).is_some_and(|value| !one_or_many(value).iter().all(is_neutral)) {
                let why = "this is not supported, and would change the output; remove it to serve the model without it";
                return Err(self.refuse(key, why));
            }
        }
        Ok(())
    }

    /// An error that quotes the setting and says what is wrong with it.
    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        const MAX_CHARS: usize = 80;
        let mut value = self.value(key).map_or("missing".into(), Value::to_string);
        if let Some((end, _)) = value.char_indices().nth(MAX_CHARS) {
            value.replace_range(end.., "…");
        }
        Error::new(&self.file, format!("{}{key} is {value}: {why}", self.prefix))
    }
}

pub(crate) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Python writes a bare `Infinity`, which is not JSON. It becomes the object that transformers writes today.
fn quote_infinities(text: &str) -> String {
    let mut in_string = false;
    let respell = |piece: &str| {
        let backslashes = piece.trim_end_matches('"').chars().rev().take_while(|&letter| letter == '\\').count();
        let respelled =
            if in_string { piece.into() } else { piece.replace("Infinity", r#"{"__float__": "Infinity"}"#) };
        in_string = !in_string || backslashes % 2 == 1;
        respelled
    };
    text.split_inclusive('"').map(respell).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_bare_infinity_is_quoted() {
        let text = r#"{"Infinity": "a \" Infinity \\", "": [0.0, Infinity]}"#;
        let wanted = r#"{"Infinity": "a \" Infinity \\", "": [0.0, {"__float__": "Infinity"}]}"#;
        assert_eq!(super::quote_infinities(text), wanted);
    }
}
