//! The grammar of arguments that are XML elements named by their keys, with [`NAMESPACE`] before each tag.
//!
//! An array or an object may always be written as JSON, which the parser takes too. It must be where elements cannot be
//! held to its schema.

use std::collections::HashSet;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::members::{banned, other_keys, search, standalone, union};
use super::rules::{Rules, Strictness, arguments_schema, literal};
use crate::chat::Tool;
use crate::chat::markers::NAMESPACE;
use crate::chat::schema::{Alternatives, Branch, RELATIONS, Schema, ValueSyntax};
use crate::chat::tojson::python_json;

/// The element around each of an array's values.
pub const ITEM: &str = "item";
const MAX_DEPTH: usize = 4;
const ANY_KEY: &str = r"/[^<>\/\s]([^<>\n]*[^<>\s])?/";
const UNFOLLOWED: [&str; 5] = ["oneOf", "prefixItems", "contains", "unevaluatedItems", "uniqueItems"];

/// The elements of any one branch of the tool's schema, in its order.
pub fn element_arguments(rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
    if rules.dialect.markers.id(NAMESPACE).is_none() {
        return Err(Error::Tokenizer(format!("this model's tokenizer has no token {NAMESPACE}")));
    }
    let root = if strictness == Strictness::AnyObject { json!({}) } else { arguments_schema(tool, strictness) };
    let mut elements = Elements { rules, schema: Schema::new(&root), strictness, depth: 0 };
    if let Some(regex) = &tool.input_regex {
        let input = elements.rules.terminal(&search(&format!("^{regex}$")))?;
        return elements.named(Tool::INPUT, &input);
    }
    let (branches, mut forms) = (elements.schema.branches().to_vec(), Vec::new());
    let named = Vec::from_iter(branches.iter().flat_map(Branch::keys));
    for branch in &branches {
        forms.extend(elements.members(branch, &named)?);
    }
    union(elements.rules, &elements.schema, &forms, strictness)
}

struct Elements<'a, 'b> {
    rules: &'a mut Rules<'b>,
    schema: Schema<'a>,
    strictness: Strictness,
    /// The arrays and objects that are open within the arguments.
    depth: usize,
}

impl<'a> Elements<'a, '_> {
    fn named(&mut self, key: &str, value: &str) -> Result<String, Error> {
        let [open, close] = ["", "/"].map(|slash| literal(&format!("<{slash}{key}>")));
        let namespace = self.rules.marker(NAMESPACE);
        self.rules.rule(&format!("{namespace} {open} {value} {namespace} {close}"))
    }

    /// With a key that matches a terminal's `body`. No grammar can have the two tags agree.
    fn unnamed(&mut self, body: &str, value: &str) -> Result<String, Error> {
        let key = self.rules.terminal(&format!(r#"{body} & ~("invoke" /( .*)?/)"#))?;
        let [open, close] = ["<", "</"].map(|start| self.rules.terminal(&format!(r#""{start}" {key} ">""#)));
        let namespace = self.rules.marker(NAMESPACE);
        self.rules.rule(&format!("{namespace} {} {value} {namespace} {}", open?, close?))
    }

    /// Absent if the branch requires a member that it allows no value for.
    fn members(&mut self, branch: &Branch<'a>, named: &[&str]) -> Result<Option<String>, Error> {
        let (required, mut members) = (HashSet::<_>::from_iter(branch.required()), vec![literal("")]);
        self.rules.count(branch.keys().len())?;
        for key in branch.keys() {
            if !is_tag_name(key) {
                return Err(Error::Grammar(format!("this model's calls cannot name an argument {}", literal(key))));
            }
            match self.value(&self.schema.property(branch, key))? {
                Some(value) => members.push(self.named(key, &value)? + if required.contains(key) { "" } else { "?" }),
                None if required.contains(key) => return Ok(None),
                None => {}
            }
        }
        let mut others = Vec::new();
        for (key, property) in other_keys(branch, named, self.strictness != Strictness::Strict || self.depth > 0) {
            let Some(value) = self.value(&property)? else { continue };
            others.push(self.unnamed(&[ANY_KEY, &key].concat(), &value)?);
        }
        members.extend((!others.is_empty()).then(|| format!("({})*", others.join(" | "))));
        self.rules.rule(&members.join(" ")).map(Some)
    }

    /// Absent if no value fits.
    fn value(&mut self, property: &[&'a Value]) -> Result<Option<String>, Error> {
        let alternatives = self.schema.alternatives(property);
        if alternatives.choices().is_some_and(|choices| choices.is_empty()) {
            return Ok(None);
        }
        if property.iter().all(|part| **part == true || part.as_object().is_some_and(|it| it.is_empty())) {
            const ANY: &str = "any_value";
            let element = self.unnamed(ANY_KEY, ANY)?;
            return Ok(Some(self.rules.recursive(ANY, &format!("TEXT | {element}+"))));
        }
        let text = match alternatives.syntax(self.strictness == Strictness::Strict) {
            ValueSyntax::Bare => {
                let others = String::from_iter(banned(property).iter().map(|text| format!(" & ~{}", literal(text))));
                self.rules.terminal(&format!("TEXT{others}"))?
            }
            ValueSyntax::Choice(choices) => {
                let spell = |choice: &Value| choice.as_str().map_or_else(|| python_json(choice), String::from);
                let choices = Vec::from_iter(choices.into_iter().map(|choice| literal(&spell(choice))));
                self.rules.terminal(&choices.join(" | "))?
            }
            ValueSyntax::Json => self.rules.json(&standalone(property, self.schema.root), self.strictness)?,
        };
        self.depth += 1;
        let nested = if self.depth > MAX_DEPTH { Ok(None) } else { self.nested(&alternatives) };
        self.depth -= 1;
        Ok(Some(nested?.map_or(text.clone(), |nested| format!("({text} | {nested})"))))
    }

    /// The elements of a value that can be only one kind of array or object, and no string.
    fn nested(&mut self, alternatives: &Alternatives<'a>) -> Result<Option<String>, Error> {
        let kinds = [json!([]), json!({})];
        let forms = Vec::from_iter(alternatives.each().flat_map(|(branch, own)| {
            Vec::from_iter(
                kinds.iter().filter(|kind| own.allow(kind)).map(|kind| (branch, kind, own.choices().is_some())),
            )
        }));
        let [(branch, kind, false)] = forms[..] else { return Ok(None) };
        let is_unfollowed = RELATIONS.iter().chain(&UNFOLLOWED).any(|keyword| branch.has(keyword));
        if is_unfollowed || alternatives.allow(&json!("")) || branch.0.iter().any(|part| part["items"].is_array()) {
            return Ok(None);
        } else if kind.is_object() {
            let keys = branch.keys();
            return if keys.iter().all(|key| is_tag_name(key)) { self.members(branch, &keys) } else { Ok(None) };
        }
        let bounds = |keyword: &'static str| branch.0.iter().filter_map(move |part| part[keyword].as_u64());
        let (least, most) = (bounds("minItems").max().unwrap_or(0), bounds("maxItems").min());
        let item = self.value(&Vec::from_iter(branch.0.iter().filter_map(|part| part.get("items"))))?;
        let Some(item) = item.filter(|_| most.is_none_or(|most| most >= least.max(1))) else { return Ok(None) };
        let most = most.map_or(String::new(), |most| most.to_string());
        Ok(Some(format!("{}{{{least},{most}}}", self.named(ITEM, &item)?)))
    }
}

fn is_tag_name(key: &str) -> bool {
    !key.is_empty() && !key.contains('>') && !key.starts_with('/') && key != "tool_call"
}
