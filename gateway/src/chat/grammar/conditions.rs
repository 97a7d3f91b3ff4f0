//! Rewrites a schema's conditions as unions, which a grammar can follow. `if` becomes the condition with `then`, or its
//! negation with `else`. `not` and dependencies are special cases. A condition that cannot be negated stays as it is.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::keywords::{HOLD_SCHEMAS, MAP_SCHEMAS};
use crate::chat::schema::{Branch, Schema, members};

/// Unions multiply, so conditions past this many combinations stay as they are.
const MAX_FORMS: usize = 128;

pub fn as_unions(root: &Value) -> Value {
    let mut copy = root.clone();
    Rewriter { schema: Schema::new(root), forms: 1 }.rewrite(root, &mut copy, &[]);
    copy
}

struct Rewriter<'a> {
    schema: Schema<'a>,
    forms: usize,
}

impl<'a> Rewriter<'a> {
    /// `outer` are the schemas that apply to the same value as `part` does.
    fn rewrite(&mut self, part: &'a Value, copy: &mut Value, outer: &[&'a Value]) {
        if let (Value::Array(parts), Value::Array(copies)) = (part, &mut *copy) {
            return parts.iter().zip(copies).for_each(|(part, copy)| self.rewrite(part, copy, outer));
        }
        let branch = Branch([outer, &[part]].concat());
        for (keyword, inner) in part.as_object().into_iter().flatten() {
            let name = keyword.as_str();
            if matches!(name, "allOf" | "anyOf" | "oneOf" | "then" | "else") {
                self.rewrite(inner, &mut copy[name], &branch.0);
            } else if HOLD_SCHEMAS.contains(&name) {
                self.rewrite(inner, &mut copy[name], &[]);
            } else if MAP_SCHEMAS.contains(&name) {
                members(part, name).for_each(|(key, inner)| self.rewrite(inner, &mut copy[name][key], &[]));
            }
        }
        if let Some(failures) = part.get("if").and_then(|condition| self.negate(condition, &branch)) {
            let [then, otherwise] = ["then", "else"].map(|side| copy.get(side).cloned().unwrap_or(json!({})));
            let unmet = failures.into_iter().map(|failure| json!({"allOf": [failure, otherwise]}));
            let options = [json!({"allOf": [part["if"], then]})].into_iter().chain(unmet).collect();
            self.replace(copy, &["if", "then", "else"], options);
        }
        if let Some(failures) = part.get("not").and_then(|banned| self.negate(banned, &branch)) {
            self.replace(copy, &["not"], failures);
        }
        for keyword in ["dependentRequired", "dependentSchemas", "dependencies"] {
            for (key, then) in members(part, keyword) {
                let then = if then.is_array() { json!({"required": then}) } else { then.clone() };
                self.replace(copy, &[], vec![json!({"allOf": [{"required": [key]}, then]}), without(key)]);
            }
        }
    }

    fn replace(&mut self, schema: &mut Value, replaced: &[&str], options: Vec<Value>) {
        let forms = self.forms * options.len();
        let Some(keywords) = schema.as_object_mut().filter(|_| (1..=MAX_FORMS).contains(&forms)) else { return };
        self.forms = forms;
        keywords.retain(|keyword, _| !replaced.contains(&keyword.as_str()));
        if let Value::Array(parts) = keywords.entry("allOf").or_insert(json!([])) {
            parts.push(json!({"anyOf": options}));
        }
    }

    /// The ways in which a value of the branch can fail the condition.
    fn negate(&self, condition: &'a Value, branch: &Branch<'a>) -> Option<Vec<Value>> {
        let mut failures = Vec::new();
        for (keyword, operand) in condition.as_object()? {
            self.schema.spend(1 + branch.0.len()).then_some(())?;
            match keyword.as_str() {
                "title" | "description" | "$comment" => {}
                "type" if branch.0.iter().any(|part| part["type"] == *operand) => {}
                "not" => failures.push(operand.clone()),
                "minimum" => failures.push(json!({"exclusiveMaximum": operand})),
                "maximum" => failures.push(json!({"exclusiveMinimum": operand})),
                "exclusiveMinimum" => failures.push(json!({"maximum": operand})),
                "exclusiveMaximum" => failures.push(json!({"minimum": operand})),
                "const" => failures.extend(self.other_than(std::slice::from_ref(operand), branch)?),
                "enum" => failures.extend(self.other_than(operand.as_array()?, branch)?),
                "required" => {
                    let given = branch.required();
                    let keys = operand.as_array().filter(|keys| keys.len() <= MAX_FORMS)?.iter();
                    failures.extend(keys.filter_map(Value::as_str).filter(|key| !given.contains(key)).map(without));
                }
                "properties" => {
                    for (key, test) in operand.as_object()? {
                        let own = self.negate(test, &Branch(self.schema.property(branch, key)))?;
                        failures.extend(own.iter().map(|own| json!({"properties": {key: own}, "required": [key]})));
                    }
                }
                "allOf" | "anyOf" => {
                    let parts = operand.as_array()?.iter().map(|part| self.negate(part, branch));
                    let parts: Vec<_> = parts.collect::<Option<_>>()?;
                    if keyword == "allOf" {
                        failures.extend(parts.concat());
                    } else if parts.iter().all(|part| !part.is_empty()) {
                        failures.push(json!({"allOf": Value::from_iter(parts.iter().map(|it| json!({"anyOf": it})))}));
                    }
                }
                _ => return None,
            }
        }
        Some(failures)
    }

    /// Schemas for the branch's values that are not listed.
    fn other_than(&self, listed: &[Value], branch: &Branch<'a>) -> Option<Vec<Value>> {
        let is_flag = branch.0.iter().any(|part| part["type"] == "boolean");
        let flags = is_flag.then(|| vec![&Value::Bool(true), &Value::Bool(false)]);
        if let Some(mut others) = self.schema.alternatives(&branch.0).choices().or(flags) {
            self.schema.spend(others.len() * listed.len() / 8).then_some(())?;
            others.retain(|choice| !listed.contains(choice));
            return Some(Vec::from_iter((!others.is_empty()).then(|| json!({"enum": others}))));
        }
        if let [Value::Number(number)] = listed {
            return Some(vec![json!({"anyOf": [{"exclusiveMaximum": number}, {"exclusiveMinimum": number}]})]);
        }
        let words: Vec<_> = listed.iter().map(Value::as_str).collect::<Option<_>>()?;
        self.schema.spend(words.iter().map(|word| word.len().pow(2)).sum()).then_some(())?;
        // JSON is held to the pattern, and a string between tags to the list.
        Some(vec![json!({"pattern": none_of(&words), "not": {"enum": words}})])
    }
}

fn without(key: &str) -> Value {
    json!({"properties": {key: false}})
}

/// A pattern with no look-around for any other string: one that ends inside the trie of the words, or leaves it.
fn none_of(words: &[&str]) -> String {
    let escape = |letter: char| format!(r"\x{{{:x}}}", u32::from(letter));
    let mut trie = BTreeMap::<&str, String>::new();
    for word in words {
        word.char_indices().for_each(|(at, next)| trie.entry(&word[..at]).or_default().push_str(&escape(next)));
        trie.entry(word).or_default();
    }
    let node = |(prefix, next): (&str, String)| {
        let other = if next.is_empty() { r"[\s\S]".into() } else { format!("[^{next}]") };
        let may_end = if words.contains(&prefix) { "" } else { "?" };
        format!(r"{}({other}[\s\S]*){may_end}", String::from_iter(prefix.chars().map(escape)))
    };
    format!("^({})$", Vec::from_iter(trie.into_iter().map(node)).join("|"))
}
