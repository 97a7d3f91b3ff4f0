//! What a tool's schema says about one argument, for the format that writes values without their types.

use std::collections::HashSet;
use std::mem::discriminant;

use serde_json::Value;

/// Bounds the work on a schema with many alternatives.
const MAX_VISITS: usize = 256;
const NULL: &[Value] = &[Value::Null];

/// The alternatives that a value may fit, with unions and references resolved.
pub struct Alternatives<'a>(Vec<&'a Value>);

impl<'a> Alternatives<'a> {
    pub fn new(schema: &'a Value, root: &'a Value) -> Self {
        let (mut pending, mut found, mut seen) = (vec![schema], Vec::new(), HashSet::new());
        for _ in 0..MAX_VISITS {
            let Some(schema) = pending.pop() else { break };
            let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
            let union = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array());
            match (target, union) {
                _ if !seen.insert(std::ptr::from_ref(schema)) => {}
                _ if schema.get("type").is_some() => found.push(schema),
                (Some(target), _) => pending.push(target),
                (None, Some(union)) => pending.extend(union.iter().take(MAX_VISITS).rev()),
                (None, None) => found.push(schema),
            }
        }
        Self(found)
    }

    /// Whether a value of this one's type could fit.
    pub fn allow(&self, value: &Value) -> bool {
        let is_named = |name: &Value| match name.as_str().unwrap_or_default() {
            "null" => value.is_null(),
            "boolean" => value.is_boolean(),
            "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            "number" => value.is_number(),
            "string" => value.is_string(),
            "array" => value.is_array(),
            "object" => value.is_object(),
            _ => false,
        };
        self.0.iter().any(|schema| match (&schema["type"], listed(schema)) {
            (Value::Null, Some(listed)) => listed.iter().any(|item| discriminant(item) == discriminant(value)),
            (Value::Null, None) => true,
            (Value::Array(names), _) => names.iter().any(is_named),
            (name, _) => is_named(name) || value.is_null() && schema["nullable"] == true,
        })
    }

    pub fn allow_strings(&self) -> bool {
        self.allow(&"".into())
    }

    /// The only values that fit, if they are listed.
    pub fn choices(&self) -> Option<Vec<&'a Value>> {
        let choices = |schema: &&'a Value| listed(schema).or((schema["type"] == "null").then_some(NULL));
        let lists: Option<Vec<_>> = self.0.iter().map(choices).collect();
        lists.filter(|lists| !lists.is_empty()).map(|lists| lists.into_iter().flatten().collect())
    }
}

fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// How a grammar has an argument written, and so how it is read back.
pub enum Writing<'a> {
    /// Strings as they are, with no quotes.
    Bare,
    /// One of these, with strings bare.
    Choice(Vec<&'a Value>),
    Json,
}

impl<'a> Writing<'a> {
    /// Only JSON can be held to a pattern or a length, so a strict tool's strings that have one come in quotes.
    pub fn of(schema: &'a Value, root: &'a Value, strict: bool) -> Self {
        let alternatives = Alternatives::new(schema, root);
        let is_free = |schema: &Value| {
            let free = ["type", "enum", "const", "anyOf", "$ref", "title", "description", "default", "examples"];
            schema.as_object().is_none_or(|keywords| keywords.keys().all(|key| free.contains(&key.as_str())))
        };
        let are_free = is_free(schema) && alternatives.0.iter().all(|schema| is_free(schema));
        let some_are_listed = alternatives.0.iter().any(|schema| listed(schema).is_some());
        match alternatives.choices() {
            _ if !alternatives.allow_strings() => Self::Json,
            Some(choices) if are_free || !strict => Self::Choice(choices),
            _ if !strict || are_free && !some_are_listed => Self::Bare,
            _ => Self::Json,
        }
    }
}
