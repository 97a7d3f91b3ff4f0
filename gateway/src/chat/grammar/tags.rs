//! The grammar of arguments that each have a tag.

use std::collections::HashSet;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::keywords::asserts_nothing;
use super::rules::{Rules, Strictness, arguments_schema, literal};
use crate::chat::Tool;
use crate::chat::schema::{Branch, RELATIONS, Schema, ValueSyntax, members};
use crate::chat::tojson::python_json;

/// How a format writes one argument: `before_key`, the key, `after_key`, the value and `after_value`.
pub struct ArgumentTags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub after_value: &'static str,
}

/// Tags that are tokens cannot be part of a terminal. Spelled ones must be, or the text beside them would run on.
impl ArgumentTags {
    /// The tags around a key that matches a terminal's `body`.
    fn around_key(&self, rules: &mut Rules, body: &str) -> Result<String, Error> {
        let (before, after) = (rules.markup(self.before_key), rules.markup(self.after_key));
        if rules.has_tokens(self.before_key) || rules.has_tokens(self.after_key) {
            return Ok(format!("{before} {} {after}", rules.terminal(body)?));
        }
        rules.terminal(&format!("{before} ({body}) {after}"))
    }

    /// A value that matches a terminal's `body` and lacks the closing tag, and then that tag.
    fn closed_value(&self, rules: &mut Rules, body: &str) -> Result<String, Error> {
        let body = format!("({body}) & ~(TEXT {} TEXT)", literal(self.after_value.trim_end()));
        let end = rules.markup(self.after_value);
        if rules.has_tokens(self.after_value) {
            return Ok(format!("{} {end}", rules.terminal(&body)?));
        }
        rules.terminal(&format!("({body}) {end}"))
    }

    /// Any value but the `banned` ones, with its closing tag.
    fn free_value(&self, rules: &mut Rules, banned: &[&str]) -> Result<String, Error> {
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
    if strictness == Strictness::Strict {
        check_strict(&tags.schema)?;
    }
    if forms.is_empty() {
        return Err(Error::Grammar("no arguments fit its schema".into()));
    }
    tags.rules.rule(&forms.join(" | "))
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
            let head = match self.rules.has_tokens(before) {
                true => self.syntax.around_key(self.rules, &literal(key))?,
                false => literal(&[before, key, after].concat()),
            };
            tags.push(self.rules.rule(&format!("{head} {value}"))? + optional);
        }
        let others = self.others(branch)?;
        tags.extend((!others.is_empty()).then(|| format!("({})*", others.join(" | "))));
        self.rules.rule(&tags.join(" ")).map(Some)
    }

    /// Arguments that the schema invites without naming them. A key that two patterns might match is left out.
    fn others(&mut self, branch: &Branch<'a>) -> Result<Vec<String>, Error> {
        let patterns: Vec<_> = branch.0.iter().flat_map(|part| members(part, "patternProperties")).collect();
        let additional = |part: &&'a Value| part.get("additionalProperties");
        let mut kinds = Vec::new();
        for (index, &(pattern, schema)) in patterns.iter().enumerate() {
            let strangers = branch.0.iter().filter(|part| part["patternProperties"].get(pattern).is_none());
            kinds.push((Some(index), strangers.filter_map(additional).chain([schema]).collect()));
        }
        let unmatched: Vec<_> = branch.0.iter().filter_map(additional).collect();
        let says_nothing = branch.keys().is_empty() && patterns.is_empty() && self.strictness != Strictness::Strict;
        kinds.extend((says_nothing || !unmatched.is_empty()).then_some((None, unmatched)));

        let mut tags = Vec::new();
        for (own, property) in kinds {
            let Some(value) = self.value(&property)? else { continue };
            let named = self.schema.branches().iter().flat_map(Branch::keys);
            let mut key = vec![r"/[^<>\s]([^<>\n]*[^<>\s])?/".to_owned()];
            let named: Vec<_> = named.map(literal).collect();
            key.extend((!named.is_empty()).then(|| format!("~({})", named.join(" | "))));
            for (index, (pattern, _)) in patterns.iter().enumerate() {
                // In a union, an anchor holds for one alternative only.
                let widest = if pattern.contains('|') { pattern.trim_matches(['^', '$']) } else { pattern };
                key.push(if own == Some(index) { search(pattern) } else { format!("~({})", search(widest)) });
            }
            tags.push(format!("{} {value}", self.syntax.around_key(self.rules, &key.join(" & "))?));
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
            ValueSyntax::Bare => {
                let banned = property.iter().filter_map(|part| part["not"]["enum"].as_array()).flatten();
                let banned: Vec<_> = banned.filter_map(Value::as_str).collect();
                self.syntax.free_value(self.rules, &banned)?
            }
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

/// A JSON schema's pattern matches anywhere, and Lark's must match all.
fn search(pattern: &str) -> String {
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
fn standalone(property: &[&Value], root: &Value) -> Value {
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
