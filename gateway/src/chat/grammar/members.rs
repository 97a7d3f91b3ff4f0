//! What the grammars share that spell out an object's members themselves, as its syntax is not JSON's.

use std::collections::HashSet;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::keywords::asserts_nothing;
use super::rules::{Rules, Strictness, literal};
use crate::chat::schema::{Branch, RELATIONS, Schema, members};

/// Any of the `forms` that were made for the branches of a tool's schema.
pub fn union(rules: &mut Rules, schema: &Schema, forms: &[String], strictness: Strictness) -> Result<String, Error> {
    if strictness == Strictness::Strict {
        check_strict(schema)?;
    }
    if forms.is_empty() {
        return Err(Error::Grammar("no arguments fit its schema".into()));
    }
    rules.rule(&forms.join(" | "))
}

/// The members that a branch invites without naming them: what to add to a terminal for any key, and the value's
/// schemas. A key that two patterns might match is left out. With `is_open`, a branch that names none invites any.
pub fn other_keys<'a>(branch: &Branch<'a>, named: &[&str], is_open: bool) -> Vec<(String, Vec<&'a Value>)> {
    let patterns: Vec<_> = branch.0.iter().flat_map(|part| members(part, "patternProperties")).collect();
    let additional = |part: &&'a Value| part.get("additionalProperties");
    let mut kinds = Vec::new();
    for (index, &(pattern, schema)) in patterns.iter().enumerate() {
        let strangers = branch.0.iter().filter(|part| part["patternProperties"].get(pattern).is_none());
        kinds.push((Some(index), strangers.filter_map(additional).chain([schema]).collect()));
    }
    let unmatched: Vec<_> = branch.0.iter().filter_map(additional).collect();
    let says_nothing = branch.keys().is_empty() && patterns.is_empty() && is_open;
    kinds.extend((says_nothing || !unmatched.is_empty()).then_some((None, unmatched)));

    let conditions = |own: Option<usize>| {
        let names = (!named.is_empty()).then(|| Vec::from_iter(named.iter().map(|key| literal(key))).join(" | "));
        let matches = patterns.iter().enumerate().map(|(index, (pattern, _))| {
            // In a union, an anchor holds for one alternative only.
            let widest = if pattern.contains('|') { pattern.trim_matches(['^', '$']) } else { pattern };
            if own == Some(index) { format!(" & {}", search(pattern)) } else { format!(" & ~({})", search(widest)) }
        });
        names.map(|names| format!(" & ~({names})")).into_iter().chain(matches).collect()
    };
    kinds.into_iter().map(|(own, property)| (conditions(own), property)).collect()
}

/// The strings that a value must not be.
pub fn banned<'a>(property: &[&'a Value]) -> Vec<&'a str> {
    property.iter().filter_map(|part| part["not"]["enum"].as_array()).flatten().filter_map(Value::as_str).collect()
}

/// A JSON schema's pattern matches anywhere, and Lark's must match all.
pub fn search(pattern: &str) -> String {
    let (before, pattern) = pattern.strip_prefix('^').map_or((".*", pattern), |rest| ("", rest));
    let (pattern, after) = pattern.strip_suffix('$').map_or((pattern, ".*"), |rest| (rest, ""));
    let (mut escaped, mut follows_backslash) = (String::new(), false);
    for letter in pattern.chars() {
        if matches!(letter, '/' | '\n') && !follows_backslash {
            escaped.push('\\');
        }
        escaped.push(if letter == '\n' { 'n' } else { letter });
        follows_backslash = letter == '\\' && !follows_backslash;
    }
    format!("/{before}(?:{escaped}){after}/")
}

fn check_strict<'a>(schema: &Schema<'a>) -> Result<(), Error> {
    let branches = schema.branches();
    let mut keywords = branches.iter().flat_map(|it| &it.0).filter_map(|part| part.as_object()).flatten();
    let is_unsupported = |key: &str| RELATIONS.contains(&key) || key == "const" || key == "enum";
    let unsupported = keywords.find(|(key, value)| is_unsupported(key) && !asserts_nothing(key, value));
    let exclusive: Vec<_> = branches.iter().filter(|branch| branch.has("oneOf")).collect();
    let overlaps = |one: &&Branch<'a>| {
        exclusive.iter().any(|other| !std::ptr::eq(*one, *other) && !never_fits(schema, one, other))
    };
    let problem = if let Some((keyword, _)) = unsupported {
        format!("`{keyword}` at the top of a schema")
    } else if exclusive.iter().any(overlaps) && schema.is_understood() {
        "a `oneOf` whose branches overlap".into()
    } else if !schema.is_understood() {
        "a `$ref` that is not found, a pattern that cannot be compiled, or so many branches".into()
    } else {
        return Ok(());
    };
    Err(Error::Grammar(format!("this model's calls cannot be held to {problem}")))
}

/// Whether no arguments that are written for one branch fit the other.
fn never_fits<'a>(schema: &Schema<'a>, written: &Branch<'a>, other: &Branch<'a>) -> bool {
    let keys: HashSet<_> = written.keys().into_iter().collect();
    let differs = |key: &str| {
        let [ours, theirs] = [written, other].map(|branch| schema.alternatives(&schema.property(branch, key)));
        match (ours.choices(), theirs.choices()) {
            (_, Some(theirs)) if theirs.is_empty() => true,
            (Some(ours), Some(theirs)) => {
                schema.spend((ours.len() + theirs.len()) / 8)
                    && HashSet::<_>::from_iter(ours).is_disjoint(&HashSet::from_iter(theirs))
            }
            (Some(ours), None) => !ours.iter().any(|choice| theirs.allow(choice)),
            (None, _) => false,
        }
    };
    other.required().into_iter().any(|key| !keys.contains(key) || differs(key))
        || written.required().into_iter().any(differs)
}

/// The schemas as one, with a copy of the root for their references to point into.
pub fn standalone(property: &[&Value], root: &Value) -> Value {
    let mut schema = json!({"allOf": property});
    if redirect_references(&mut schema) {
        schema["$defs"] = json!({"root": root});
        redirect_references(&mut schema["$defs"]);
    }
    schema
}

/// Points each local reference into that copy, and says whether there was any.
fn redirect_references(schema: &mut Value) -> bool {
    let mut found = false;
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && reference.starts_with('#')
    {
        reference.insert_str(1, "/$defs/root");
        found = true;
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| found |= redirect_references(item)),
        Value::Object(members) => members.values_mut().for_each(|member| found |= redirect_references(member)),
        _ => {}
    }
    found
}
