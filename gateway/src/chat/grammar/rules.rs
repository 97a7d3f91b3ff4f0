//! A builder of Lark grammars, which names each distinct rule once.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use spillway_grammar::{Error, Grammars, MAX_GRAMMAR_BYTES};

use super::{conditions, keywords};
use crate::chat::Tool;
use crate::chat::markers::{MarkerTokens, NAMESPACE};
use crate::chat::schema::Schema;

/// What may stand between the parts of JSON: room to indent, and none to loop in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,40}";

/// llguidance's fuel does not cover the time that properties take, which grows with the square of an object's count.
const MAX_PROPERTIES_OF_OBJECT: usize = 500;
const MAX_PROPERTIES: usize = 5000;
/// References let a small schema ask for the same large rule over and over.
const MAX_WORK_BYTES: usize = 32 * MAX_GRAMMAR_BYTES;

/// How closely a value is held to its schema.
#[derive(Clone, Copy, PartialEq)]
pub enum Strictness {
    /// A keyword that cannot be enforced is an error.
    Strict,
    /// Such a keyword is passed over.
    Lenient,
    /// Only which arguments are required is enforced.
    Outline,
    AnyObject,
}

/// What a grammar depends on in its model.
pub struct Dialect<'a> {
    pub markers: &'a MarkerTokens,
    pub stop_token_ids: &'a [u32],
    pub grammars: Option<&'a Grammars>,
    /// The chat template's source.
    pub template: &'a str,
}

/// Each method gives an expression, and defines the rules that it needs.
pub struct Rules<'a> {
    pub dialect: Dialect<'a>,
    definitions: String,
    /// Of each definition, by its kind, options and body.
    names: HashMap<String, String>,
    properties: usize,
    /// The bytes of all definitions that were asked for, also of those that were there already.
    work: usize,
}

impl<'a> Rules<'a> {
    pub fn new(dialect: Dialect<'a>) -> Self {
        Self { dialect, definitions: "TEXT: /(?s:.*)/\n".into(), names: HashMap::new(), properties: 0, work: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.definitions)
    }

    pub fn rule(&mut self, body: &str) -> Result<String, Error> {
        self.define("rule", "", body)
    }

    /// A rule whose body has its own name in it.
    pub fn recursive(&mut self, name: &str, body: &str) -> String {
        if self.names.insert(name.into(), name.into()).is_none() {
            self.definitions.extend([name, ": ", body, "\n"]);
        }
        name.into()
    }

    pub fn terminal(&mut self, body: &str) -> Result<String, Error> {
        self.define("TERMINAL", "", body)
    }

    /// Any text, through the first `end`.
    pub fn text_through(&mut self, end: &str) -> Result<String, Error> {
        self.other_text_through(&[], end)
    }

    /// As [`Self::text_through`], but with none of the `banned` texts before the `end`.
    pub fn other_text_through(&mut self, banned: &[&str], end: &str) -> Result<String, Error> {
        let others = banned.iter().map(|text| format!(" & ~({} TEXT)", literal(&[text, end.trim_end()].concat())));
        self.define("rule", "[lazy]", &format!("TEXT {}{}", literal(end), String::from_iter(others)))
    }

    /// Any tokens that do not stop the reply, through `marker`, if that is a token. Unlike text, they may leave a
    /// character unfinished, as they do when a budget cuts reasoning short. With `quotable`, the marker does not count
    /// between two backticks.
    pub fn tokens_through(&self, marker: &str, quotable: bool) -> Option<String> {
        let id = self.dialect.markers.id(marker)?;
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let ends = list(&[&[id], self.dialect.stop_token_ids].concat());
        let backticks = self.dialect.grammars.map(Grammars::backticks);
        Some(match backticks.filter(|it| quotable && !it.first.is_empty() && !it.last.is_empty()) {
            Some(backticks) => {
                let (before, after) = (list(&backticks.last), list(&backticks.first));
                format!("(<[^{ends},{before}]> | <[{before}]> (<[{id}]> <[{after}]>)?)* <[{id}]>")
            }
            None => format!("<[^{ends}]>* <[{id}]>"),
        })
    }

    pub fn marker(&self, marker: &str) -> String {
        if let Some(tag) = marker.strip_prefix(NAMESPACE).filter(|tag| !tag.is_empty()) {
            return format!("{} {}", self.marker(NAMESPACE), self.marker(tag));
        }
        self.dialect.markers.id(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    }

    /// A fixed text, with each tag in it as its token if it is one.
    pub fn markup(&self, text: &str) -> String {
        if !self.has_tokens(text) {
            return literal(text);
        }
        Vec::from_iter(pieces(text).map(|piece| self.marker(piece))).join(" ")
    }

    pub fn has_tokens(&self, text: &str) -> bool {
        pieces(text).any(|piece| self.dialect.markers.id(piece).is_some())
    }

    /// A tool's arguments as a JSON object.
    pub fn json_arguments(&mut self, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        self.json(&arguments_schema(tool, strictness), strictness)
    }

    pub fn json(&mut self, schema: &Value, strictness: Strictness) -> Result<String, Error> {
        let mut schema = match schema {
            _ if strictness == Strictness::AnyObject => json!({"type": "object"}),
            Value::Object(_) => schema.clone(),
            _ => json!({"allOf": [schema]}),
        };
        self.count_properties(&schema)?;
        keywords::normalize(&mut schema)?;
        let lenient = strictness != Strictness::Strict;
        // This also replaces any options of the client's, which could lift the limit on whitespace.
        schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "lenient": lenient, "coerce_one_of": lenient});
        self.rule(&format!("%json {schema}"))
    }

    fn count_properties(&mut self, schema: &Value) -> Result<(), Error> {
        let described = schema["properties"].as_object().map_or(0, Map::len);
        self.count(described.max(schema["required"].as_array().map_or(0, Vec::len)))?;
        let fields = schema.as_object().into_iter().flat_map(Map::values);
        fields.chain(schema.as_array().into_iter().flatten()).try_for_each(|inner| self.count_properties(inner))
    }

    /// Counts the properties of one object.
    pub fn count(&mut self, count: usize) -> Result<(), Error> {
        self.properties += count;
        if count > MAX_PROPERTIES_OF_OBJECT || self.properties > MAX_PROPERTIES {
            return Err(Error::Grammar(format!(
                "it has more than {MAX_PROPERTIES_OF_OBJECT} properties in an object, or {MAX_PROPERTIES} in all"
            )));
        }
        Ok(())
    }

    fn define(&mut self, kind: &str, options: &str, body: &str) -> Result<String, Error> {
        self.work += body.len();
        if self.definitions.len() + body.len() > MAX_GRAMMAR_BYTES || self.work > MAX_WORK_BYTES {
            return Err(Error::Grammar(format!("its grammar is larger than {MAX_GRAMMAR_BYTES} bytes")));
        }
        let number = self.names.len();
        let name = self.names.entry([kind, options, body].concat()).or_insert_with(|| {
            let name = format!("{kind}_{number}");
            self.definitions.extend([&name, options, ": ", body, "\n"]);
            name
        });
        Ok(name.clone())
    }
}

/// The tags of a text, and what lies between them.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split_inclusive('>').map(|part| part.split_at(part.rfind('<').unwrap_or(0)));
    parts.flat_map(<[_; 2]>::from).filter(|piece| !piece.is_empty())
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// The schema that a call's arguments are held to.
pub fn arguments_schema(tool: &Tool, strictness: Strictness) -> Value {
    if let Some(regex) = &tool.input_regex {
        let properties = json!({Tool::INPUT: {"type": "string", "pattern": format!("^{regex}$")}});
        return json!({"type": "object", "properties": properties, "required": [Tool::INPUT], "additionalProperties": false});
    }
    if strictness == Strictness::Outline {
        return Schema::of(tool).outline();
    }
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"additionalProperties": false}));
    schema["type"] = "object".into();
    if strictness == Strictness::Lenient { conditions::as_unions(&schema) } else { schema }
}
