//! The grammar of arguments that each have a tag.

use std::collections::HashSet;

use serde_json::Value;
use spillway_grammar::Error;

use super::members::{banned, other_keys, search, standalone, union};
use super::rules::{Rules, Strictness, arguments_schema, literal};
use crate::chat::Tool;
use crate::chat::schema::{Branch, Schema, ValueSyntax};
use crate::chat::tojson::python_json;

/// How a format writes one argument: `before_key`, the key, `after_key`, the value and `after_value`.
pub struct ArgumentTags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    /// Takes the place of `after_key` before a value that is no string, in a format that tells them apart.
    pub after_json_key: Option<&'static str>,
    pub after_value: &'static str,
}

/// Tags that are tokens cannot be part of a terminal. Spelled ones must be, or the text beside them would run on.
impl ArgumentTags {
    /// The tags around a key that matches a terminal's `body`.
    pub(super) fn around_key(&self, rules: &mut Rules, body: &str) -> Result<String, Error> {
        let (before, after) = (rules.markup(self.before_key), rules.markup(self.after_key));
        // Either may be written for any value. The parser follows it only as far as the schema allows.
        let after = self.after_json_key.map_or(after.clone(), |other| format!("({after} | {})", literal(other)));
        if rules.has_tokens(self.before_key) || rules.has_tokens(self.after_key) {
            return Ok(format!("{before} {} {after}", rules.terminal(body)?));
        }
        rules.terminal(&format!("{before} ({body}) {after}"))
    }

    /// A value that matches a terminal's `body` and lacks the closing tag, and then that tag.
    pub(super) fn closed_value(&self, rules: &mut Rules, body: &str) -> Result<String, Error> {
        let body = format!("({body}) & ~(TEXT {} TEXT)", literal(self.after_value.trim_end()));
        let end = rules.markup(self.after_value);
        if rules.has_tokens(self.after_value) {
            return Ok(format!("{} {end}", rules.terminal(&body)?));
        }
        rules.terminal(&format!("({body}) {end}"))
    }

    /// Any value but the `banned` ones, with its closing tag.
    pub(super) fn free_value(&self, rules: &mut Rules, banned: &[&str]) -> Result<String, Error> {
        if !rules.has_tokens(self.after_value) {
            return rules.other_text_through(banned, self.after_value);
        }
        let others = String::from_iter(banned.iter().map(|text| format!(" & ~{}", literal(text))));
        self.closed_value(rules, &format!("TEXT{others}"))
    }
}

/// The tags of any one branch of the tool's schema, in its order.
pub fn tagged_arguments(
    rules: &mut Rules,
    syntax: &ArgumentTags,
    tool: &Tool,
    strictness: Strictness,
) -> Result<String, Error> {
    if strictness == Strictness::AnyObject {
        return Ok(format!("({} {})*", syntax.around_key(rules, r"/[^<>\n]+/")?, syntax.free_value(rules, &[])?));
    }
    if let Some(regex) = &tool.input_regex {
        // It stays bare, as models write patches best.
        let head = rules.markup(&[syntax.before_key, Tool::INPUT, syntax.after_key].concat());
        return Ok(format!("{head} {}", syntax.closed_value(rules, &search(&format!("^{regex}$")))?));
    }
    let root = arguments_schema(tool, strictness);
    let mut tags = Tags { rules, syntax, schema: Schema::new(&root), strictness };
    let mut forms = Vec::new();
    for branch in tags.schema.branches().to_vec() {
        forms.extend(tags.branch(&branch)?);
    }
    union(tags.rules, &tags.schema, &forms, strictness)
}

struct Tags<'a, 'b> {
    rules: &'a mut Rules<'b>,
    syntax: &'a ArgumentTags,
    schema: Schema<'a>,
    strictness: Strictness,
}

impl<'a> Tags<'a, '_> {
    /// Absent if the branch requires an argument that it allows no value for.
    fn branch(&mut self, branch: &Branch<'a>) -> Result<Option<String>, Error> {
        let required: HashSet<_> = branch.required().into_iter().collect();
        let mut tags = vec![r#""""#.to_owned()];
        self.rules.count(branch.keys().len())?;
        for key in branch.keys() {
            if key.contains(['>', '\n']) {
                return Err(Error::Grammar(
                    "this model's calls cannot name an argument with `>` or a line break".into(),
                ));
            }
            let Some(value) = self.value(&self.schema.property(branch, key))? else {
                if required.contains(key) {
                    return Ok(None);
                }
                continue;
            };
            let optional = if required.contains(key) { "" } else { "?" };
            let (before, after) = (self.syntax.before_key, self.syntax.after_key);
            let head = match self.rules.has_tokens(before) || self.syntax.after_json_key.is_some() {
                true => self.syntax.around_key(self.rules, &literal(key))?,
                false => literal(&[before, key, after].concat()),
            };
            tags.push(self.rules.rule(&format!("{head} {value}"))? + optional);
        }
        let others = self.others(branch)?;
        tags.extend((!others.is_empty()).then(|| format!("({})*", others.join(" | "))));
        self.rules.rule(&tags.join(" ")).map(Some)
    }

    fn others(&mut self, branch: &Branch<'a>) -> Result<Vec<String>, Error> {
        let named = Vec::from_iter(self.schema.branches().iter().flat_map(Branch::keys));
        let mut tags = Vec::new();
        for (key, property) in other_keys(branch, &named, self.strictness != Strictness::Strict) {
            let Some(value) = self.value(&property)? else { continue };
            let key = format!(r"/[^<>\s]([^<>\n]*[^<>\s])?/{key}");
            tags.push(format!("{} {value}", self.syntax.around_key(self.rules, &key)?));
        }
        Ok(tags)
    }

    /// With its closing tag. Absent if no value fits.
    fn value(&mut self, property: &[&'a Value]) -> Result<Option<String>, Error> {
        let alternatives = self.schema.alternatives(property);
        if alternatives.choices().is_some_and(|choices| choices.is_empty()) {
            return Ok(None);
        }
        Ok(Some(match alternatives.syntax(self.strictness == Strictness::Strict) {
            ValueSyntax::Bare => self.syntax.free_value(self.rules, &banned(property))?,
            ValueSyntax::Choice(choices) => {
                let spell = |choice: &Value| choice.as_str().map_or_else(|| python_json(choice), String::from);
                let choices = Vec::from_iter(choices.into_iter().map(|choice| literal(&spell(choice))));
                self.syntax.closed_value(self.rules, &choices.join(" | "))?
            }
            ValueSyntax::Json => {
                let json = self.rules.json(&standalone(property, self.schema.root), self.strictness)?;
                format!("{json} {}", self.rules.markup(self.syntax.after_value))
            }
        }))
    }
}
