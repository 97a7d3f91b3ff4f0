//! The values that one argument may have, and how they are written between tags.

use serde_json::Value;

use super::Branch;

const NULL: &[Value] = &[Value::Null];

/// Keywords that say more of a value than its type or a list of choices.
const ASSERTIONS: [&str; 21] = [
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
    "unevaluatedItems",
    "properties",
    "patternProperties",
    "additionalProperties",
    "required",
    "oneOf",
];

/// Further such keywords, which relate an object's members in ways that a row of tags cannot follow.
pub const RELATIONS: [&str; 11] = [
    "not",
    "if",
    "minProperties",
    "maxProperties",
    "propertyNames",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$recursiveRef",
];

pub struct Alternatives<'a>(pub(super) Vec<Branch<'a>>);

/// How a grammar has an argument written, and so how it is read back.
pub enum ValueSyntax<'a> {
    /// Strings as they are, with no quotes.
    Bare,
    /// One of these, with strings bare.
    Choice(Vec<&'a Value>),
    Json,
}

impl<'a> Alternatives<'a> {
    /// Whether the value has one of the types and, where values are listed, is among them.
    pub fn allow(&self, value: &Value) -> bool {
        self.0.iter().any(|branch| allows(branch, value))
    }

    /// Each branch, and the alternatives that have only that.
    pub fn each(&self) -> impl Iterator<Item = (&Branch<'a>, Self)> {
        self.0.iter().map(|branch| (branch, Self(vec![branch.clone()])))
    }

    /// The only values that fit, if they are listed.
    pub fn choices(&self) -> Option<Vec<&'a Value>> {
        let lists: Option<Vec<_>> = self.0.iter().map(choices).collect();
        lists.map(|lists| lists.concat())
    }

    /// Only JSON can be held to a pattern or a length, so a strict tool's strings that have one come in quotes.
    pub fn syntax(&self, strict: bool) -> ValueSyntax<'a> {
        let takes_strings = |branch: &Branch| match choices(branch) {
            Some(choices) => choices.iter().any(|choice| choice.is_string()),
            None => allows(branch, &"".into()),
        };
        let is_plain =
            || self.0.iter().all(|branch| !ASSERTIONS.iter().chain(&RELATIONS).any(|keyword| branch.has(keyword)));
        let takes_any_string = self.0.iter().any(|branch| choices(branch).is_none() && takes_strings(branch));
        match self.choices() {
            _ if !self.0.iter().any(takes_strings) || strict && !is_plain() => ValueSyntax::Json,
            Some(choices) => ValueSyntax::Choice(choices),
            None if !strict || takes_any_string => ValueSyntax::Bare,
            None => ValueSyntax::Json,
        }
    }
}

/// Whether the part admits that type, as it does if it names none.
pub(super) fn has_type(part: &Value, name: &str) -> bool {
    match &part["type"] {
        Value::Null => *part != false,
        Value::Array(names) => names.iter().any(|each| each == name),
        one => one == name,
    }
}

fn allows(branch: &Branch, value: &Value) -> bool {
    branch.0.iter().all(|part| {
        let is_same = |choice: &Value| choice == value || choice.is_number() && choice.as_f64() == value.as_f64();
        is_typed(part, value) && listed(part).is_none_or(|choices| choices.iter().any(is_same))
    })
}

fn is_typed(part: &Value, value: &Value) -> bool {
    match value {
        Value::Null => has_type(part, "null") || part["nullable"] == true,
        Value::Bool(_) => has_type(part, "boolean"),
        Value::Number(number) => {
            has_type(part, "number") || has_type(part, "integer") && number.as_f64().is_some_and(|it| it.fract() == 0.0)
        }
        Value::String(_) => has_type(part, "string"),
        Value::Array(_) => has_type(part, "array"),
        Value::Object(_) => has_type(part, "object"),
    }
}

fn choices<'a>(branch: &Branch<'a>) -> Option<Vec<&'a Value>> {
    let of_part = |&part: &&'a Value| match part {
        Value::Bool(false) => Some(&[][..]),
        _ => listed(part).or((part["type"] == "null").then_some(NULL)),
    };
    let mut lists = branch.0.iter().filter_map(of_part);
    let mut choices: Vec<_> =
        lists.next()?.iter().filter(|it| branch.0.iter().all(|part| is_typed(part, it))).collect();
    for list in lists {
        let others: std::collections::HashSet<_> = list.iter().collect();
        choices.retain(|choice| others.contains(choice));
    }
    Some(choices)
}

fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}
