//! The grammar of arguments that are JSON but for bare keys in sorted order, and a marker for a string's quotes.
//!
//! A value that this cannot hold to its schema is written in real JSON, which the parser takes too.

use std::collections::HashSet;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::members::{banned, other_keys, search, standalone, union};
use super::rules::{Rules, Strictness, arguments_schema, literal};
use super::tags::ArgumentTags;
use crate::chat::Tool;
use crate::chat::schema::{Alternatives, Branch, RELATIONS, Schema};
use crate::chat::tojson::python_json;

const MAX_DEPTH: usize = 8;
/// What a bare key cannot hold.
const PUNCTUATION: [char; 6] = ['{', '}', ',', '<', '"', ':'];
const ANY_KEY: &str = r#"/[^{}\[\],<"':\s]([^{},<":\n]*[^{},<":\s])?/"#;
const INTEGER: &str = r"/-?(0|[1-9][0-9]{0,19})/";
const NUMBER: &str = r"/-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?/";
const OF_STRINGS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];
const OF_NUMBERS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const OF_TUPLES: [&str; 3] = ["prefixItems", "contains", "unevaluatedItems"];

/// All that follows the opening brace, for any one branch of the tool's schema.
pub fn bare_key_arguments(
    rules: &mut Rules,
    quote: &'static str,
    tool: &Tool,
    strictness: Strictness,
) -> Result<String, Error> {
    let root = if strictness == Strictness::AnyObject { json!({}) } else { arguments_schema(tool, strictness) };
    let syntax = ArgumentTags { before_key: "", after_key: ":", after_json_key: None, after_value: quote };
    let mut values = Values { rules, syntax, schema: Schema::new(&root), strictness, enclosing: Vec::new() };
    if let Some(regex) = &tool.input_regex {
        let input = values.string(&search(&format!("^{regex}$")))?;
        return Ok(format!(r#""{}:" {input} "}}""#, Tool::INPUT));
    }
    let (branches, mut forms) = (values.schema.branches().to_vec(), Vec::new());
    let named = Vec::from_iter(branches.iter().flat_map(Branch::keys));
    for branch in &branches {
        forms.extend(values.members(branch, &named)?);
    }
    union(values.rules, &values.schema, &forms, strictness)
}

struct Values<'a, 'b> {
    rules: &'a mut Rules<'b>,
    syntax: ArgumentTags,
    schema: Schema<'a>,
    strictness: Strictness,
    /// The schemas of the arrays and objects that are being spelled out.
    enclosing: Vec<Vec<&'a Value>>,
}

/// How often a member may come.
#[derive(Clone, Copy, PartialEq)]
enum Count {
    Once,
    Optional,
    Any,
}

impl<'a> Values<'a, '_> {
    /// With the closing brace. Absent if the branch requires a member that it allows no value for.
    fn members(&mut self, branch: &Branch<'a>, named: &[&str]) -> Result<Option<String>, Error> {
        let (mut keys, required) = (branch.keys(), HashSet::<_>::from_iter(branch.required()));
        keys.sort_by_cached_key(|key| key.to_lowercase());
        self.rules.count(keys.len())?;
        let mut others = Vec::new();
        for (key, property) in other_keys(branch, named, !self.is_strict() || !self.enclosing.is_empty()) {
            let Some(value) = self.value(property)? else { continue };
            others.push(format!("{} {value}", self.syntax.around_key(self.rules, &[ANY_KEY, &key].concat())?));
        }
        let other = (!others.is_empty()).then(|| self.rules.rule(&others.join(" | "))).transpose()?;
        let other = other.map(|rule| (rule, Count::Any));
        let mut members = Vec::from_iter(other.clone());
        for key in keys {
            let count = if required.contains(key) { Count::Once } else { Count::Optional };
            match self.value(self.schema.property(branch, key))? {
                Some(value) => {
                    let is_bare = !key.contains(PUNCTUATION) && key.trim().trim_matches('\'') == key && !key.is_empty();
                    let head = match is_bare {
                        true => literal(&format!("{key}:")),
                        false => format!(r#"{} ":""#, self.string(&literal(key))?),
                    };
                    members.push((self.rules.rule(&format!("{head} {value}"))?, count));
                    members.extend(other.clone());
                }
                None if count == Count::Once => return Ok(None),
                None => {}
            }
        }
        // From the last member back: what is left of an object that has had no member yet, and of one that has.
        let (mut first, mut later) = (literal("}"), literal("}"));
        for (member, count) in members.into_iter().rev() {
            let times = ["", "?", "*"][count as usize];
            let after = std::mem::take(&mut later);
            later = self.rules.rule(&format!(r#"("," {member}){times} {after}"#))?;
            first = self.rules.rule(&match count {
                Count::Once => format!("{member} {after}"),
                Count::Optional => format!("{member} {after} | {first}"),
                Count::Any => format!("{member} {later} | {first}"),
            })?;
        }
        Ok(Some(first))
    }

    /// Absent if no value fits.
    fn value(&mut self, property: Vec<&'a Value>) -> Result<Option<String>, Error> {
        let alternatives = self.schema.alternatives(&property);
        let is_related = |branch: &Branch| RELATIONS.iter().chain(&["oneOf"]).any(|keyword| branch.has(keyword));
        let is_same = |outer: &Vec<&Value>| outer.iter().zip(&property).any(|(a, b)| std::ptr::eq(*a, *b));
        let is_endless = self.enclosing.len() == MAX_DEPTH || self.enclosing.iter().any(is_same);
        if alternatives.choices().is_some_and(|choices| choices.is_empty()) {
            return Ok(None);
        } else if property.iter().all(|part| **part == true || part.as_object().is_some_and(|it| it.is_empty())) {
            return self.any().map(Some);
        } else if is_endless || self.is_strict() && alternatives.each().any(|(branch, _)| is_related(branch)) {
            return self.json(&property, None).map(Some);
        }
        self.enclosing.push(property);
        let forms: Result<Vec<_>, _> = alternatives.each().map(|(branch, own)| self.forms(branch, &own)).collect();
        self.enclosing.pop();
        let forms = forms?.concat();
        (!forms.is_empty()).then(|| self.rules.rule(&forms.join(" | "))).transpose()
    }

    /// One for each type that a branch allows. `own` has that branch alone.
    fn forms(&mut self, branch: &Branch<'a>, own: &Alternatives<'a>) -> Result<Vec<String>, Error> {
        let has_any = |keywords: &[&str]| keywords.iter().any(|keyword| branch.has(keyword));
        let is_picky = self.is_strict() && has_any(&OF_STRINGS);
        if let Some(choices) = own.choices() {
            if is_picky || self.is_strict() && has_any(&OF_NUMBERS) {
                return Ok(vec![self.json(&branch.0, None)?]);
            }
            let (strings, others): (Vec<_>, Vec<_>) = choices.into_iter().partition(|choice| choice.is_string());
            let strings = Vec::from_iter(strings.into_iter().filter_map(Value::as_str).map(literal));
            let strings = (!strings.is_empty()).then(|| self.string(&strings.join(" | "))).transpose()?;
            return Ok(others.into_iter().map(|choice| literal(&python_json(choice))).chain(strings).collect());
        }
        let constants = [Value::Null, true.into(), false.into()].into_iter().filter(|it| own.allow(it));
        let mut forms = Vec::from_iter(constants.map(|constant| literal(&constant.to_string())));
        match [own.allow(&json!(1)), own.allow(&json!(0.5))] {
            [true, _] if has_any(&OF_NUMBERS) => forms.push(self.json(&branch.0, Some("number"))?),
            [true, has_fractions] => forms.push(if has_fractions { NUMBER } else { INTEGER }.into()),
            _ => {}
        }
        if own.allow(&json!("")) {
            forms.push(if is_picky { self.json(&branch.0, Some("string"))? } else { self.text(&banned(&branch.0))? });
        }
        if own.allow(&json!([])) {
            let is_odd = |part: &&Value| part["items"].is_array() || part["uniqueItems"] == true && self.is_strict();
            match has_any(&OF_TUPLES) || branch.0.iter().any(is_odd) {
                true => forms.push(self.json(&branch.0, Some("array"))?),
                false => forms.extend(self.array(branch)?),
            }
        }
        if own.allow(&json!({})) {
            forms.extend(self.members(branch, &branch.keys())?.map(|members| format!(r#""{{" {members}"#)));
        }
        Ok(forms)
    }

    fn array(&mut self, branch: &Branch<'a>) -> Result<Option<String>, Error> {
        let bounds = |keyword: &'static str| branch.0.iter().filter_map(move |part| part[keyword].as_u64());
        let (least, most) = (bounds("minItems").max().unwrap_or(0), bounds("maxItems").min());
        let item = self.value(branch.0.iter().filter_map(|part| part.get("items")).collect())?;
        let Some(item) = item.filter(|_| most.is_none_or(|most| most >= least.max(1))) else {
            return Ok((least == 0).then(|| r#""[" "]""#.into()));
        };
        let more = match most {
            Some(1) => String::new(),
            _ => {
                format!(r#"("," {item}){{{},{}}}"#, least.max(1) - 1, most.map_or("".into(), |it| (it - 1).to_string()))
            }
        };
        Ok(Some(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" })))
    }

    fn any(&mut self) -> Result<String, Error> {
        const ANY: &str = "any_value";
        let (text, key) = (self.text(&[])?, self.syntax.around_key(self.rules, ANY_KEY)?);
        let nested = format!(r#""[" ({ANY} ("," {ANY})*)? "]" | "{{" ({key} {ANY} ("," {key} {ANY})*)? "}}""#);
        Ok(self.rules.recursive(ANY, &format!(r#""null" | "true" | "false" | {NUMBER} | {text} | {nested}"#)))
    }

    /// A string that matches a terminal's `body`.
    fn string(&mut self, body: &str) -> Result<String, Error> {
        Ok(format!("{} {}", self.rules.marker(self.syntax.after_value), self.syntax.closed_value(self.rules, body)?))
    }

    /// Any string but the `banned` ones.
    fn text(&mut self, banned: &[&str]) -> Result<String, Error> {
        Ok(format!("{} {}", self.rules.marker(self.syntax.after_value), self.syntax.free_value(self.rules, banned)?))
    }

    /// Real JSON that fits all `parts`, perhaps of one type alone.
    fn json(&mut self, parts: &[&Value], of_type: Option<&str>) -> Result<String, Error> {
        let narrowed = of_type.map(|name| json!({"type": name}));
        let parts = Vec::from_iter(parts.iter().copied().chain(&narrowed));
        self.rules.json(&standalone(&parts, self.schema.root), self.strictness)
    }

    fn is_strict(&self) -> bool {
        self.strictness == Strictness::Strict
    }
}
