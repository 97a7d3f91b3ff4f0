//! MiniMax-M3: `<tool_call>` around `<invoke name="NAME"><KEY>VALUE</KEY></invoke>`, with a token before each tag. Objects
//! are further such elements, and an array has an `<item>` for each value.

use std::collections::HashMap;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::common::{begins_with, repeated, untyped};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{ITEM, Rules, Strictness, element_arguments, literal};
use crate::chat::markers::NAMESPACE;
use crate::chat::schema::{Branch, Schema};
use crate::chat::tojson::python_json;

const OPENER: &str = "]<]minimax[>[<tool_call>";
const CLOSER: &str = "]<]minimax[>[</tool_call>";
const INVOKE: &str = "]<]minimax[>[<invoke";
const MAX_DEPTH: usize = 32;

pub struct MiniMaxM3;

impl Format for MiniMaxM3 {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["minimax_m3"],
            signs: &[NAMESPACE, "<invoke name="],
            openers: &[OPENER],
            closer: Some(CLOSER),
            body_openers: &[INVOKE],
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, _: bool, _: &[Tool]) -> Option<bool> {
        begins_with(head, &[INVOKE])
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(Unquoted)
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let pieces = Vec::from_iter(call.body.trim_start().strip_prefix(NAMESPACE)?.split(NAMESPACE));
        let (mut rest, mut calls) = (&pieces[..], Vec::new());
        while let [first, others @ ..] = rest {
            let (head, _) = tag(first).filter(|(_, text)| text.trim().is_empty())?;
            let name = head.strip_prefix("invoke name=")?.trim_matches(['"', '\'']);
            let mut reader = Reader { rest: others, has_typo: false };
            let members = reader.elements(0)?;
            // Without either end, the arguments may have been cut short.
            if !reader.close("invoke") {
                reader.has_typo = call.has_closer.then_some(true)?;
            }
            let tool = tools.iter().find(|tool| tool.name == name);
            let schema = tool.map(Schema::of).unwrap_or_default();
            let arguments = object(&members, &schema, schema.branches(), tool.is_some_and(|tool| tool.strict))?;
            calls.push(Call { name: name.into(), arguments, is_repaired: reader.has_typo });
            rest = reader.rest;
        }
        Some((calls, ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let (arguments, namespace) = (element_arguments(rules, tool, strictness)?, rules.marker(NAMESPACE));
        let head = literal(&format!("<invoke name=\"{}\">", tool.name));
        Ok(format!(r#"{namespace} {head} {arguments} {namespace} "</invoke>\n""#))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        format!(r#""\n" {} {}"#, repeated(call, "", several), rules.marker(CLOSER))
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let namespace = trust(NAMESPACE);
        let call = |function: &&Value| {
            let (name, arguments) = (function["name"].as_str().unwrap_or_default(), &function["arguments"]);
            format!("{namespace}<invoke name=\"{name}\">{}{namespace}</invoke>\n", written(arguments, &namespace))
        };
        format!("{}\n{}{}", trust(OPENER), String::from_iter(functions.iter().map(call)), trust(CLOSER))
    }
}

fn written(value: &Value, namespace: &str) -> String {
    let element =
        |key: &str, value: &Value| format!("{namespace}<{key}>{}{namespace}</{key}>", written(value, namespace));
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(|item| element(ITEM, item)).collect(),
        Value::Object(members) => members.iter().map(|(key, member)| element(key, member)).collect(),
        other => python_json(other),
    }
}

/// What stands in the tag that a piece begins with, and the text after that.
fn tag(piece: &str) -> Option<(&str, &str)> {
    piece.strip_prefix('<')?.split_once('>')
}

struct Element<'a> {
    key: &'a str,
    /// Blank if it has children.
    text: &'a str,
    children: Vec<Element<'a>>,
}

/// Takes the pieces that each follow a [`NAMESPACE`].
struct Reader<'a, 'b> {
    rest: &'b [&'a str],
    has_typo: bool,
}

impl<'a> Reader<'a, '_> {
    /// Those up to the next closing tag or call. One that has text may lack either of its tags.
    fn elements(&mut self, depth: usize) -> Option<Vec<Element<'a>>> {
        let mut elements = Vec::new();
        while let &[piece, ref rest @ ..] = self.rest {
            let (key, text) = match tag(piece) {
                Some((key, _)) if key.starts_with('/') || key.starts_with("invoke name=") => break,
                Some(opened) => opened,
                None if piece.starts_with('<') || piece.trim().is_empty() || piece.contains('>') => return None,
                None => {
                    self.has_typo = true;
                    (tag(rest.first()?)?.0.strip_prefix('/').filter(|key| *key != "invoke")?, piece)
                }
            };
            self.rest = rest;
            let is_leaf = !text.trim().is_empty() || depth == MAX_DEPTH;
            let children = if is_leaf { Vec::new() } else { self.elements(depth + 1)? };
            if !self.close(key) {
                // A tag in the text may be its own, without the token.
                self.has_typo = (!text.trim().is_empty() && !text.contains(['<', '>'])).then_some(true)?;
                self.rest.first()?;
            }
            elements.push(Element { key, text, children });
        }
        Some(elements)
    }

    /// Moves past an element's closing tag, if that comes next.
    fn close(&mut self, key: &str) -> bool {
        let next = self.rest.first().copied().and_then(tag);
        let closes = next.is_some_and(|(name, text)| name.strip_prefix('/') == Some(key) && text.trim().is_empty());
        self.rest = &self.rest[usize::from(closes)..];
        closes
    }
}

fn object<'a>(members: &[Element], schema: &Schema<'a>, branches: &[Branch<'a>], strict: bool) -> Option<String> {
    let (mut texts, mut is_string) = (Vec::new(), HashMap::new());
    for member in members {
        let mut properties = branches.iter().map(|branch| schema.property(branch, member.key));
        let json = nested(member, &properties.find(|it| !it.is_empty()).unwrap_or_default(), schema, strict)?;
        is_string.extend(json.is_some().then_some((member.key, false)));
        texts.push(json.unwrap_or_else(|| member.text.into()));
    }
    let fields = Vec::from_iter(members.iter().zip(&texts).map(|(member, text)| (member.key, text.as_str())));
    untyped::marked_object(&fields, &is_string, schema, branches, strict)
}

/// The JSON of an element that is an array or an object. An empty one is, if it cannot be a string.
fn nested<'a>(element: &Element, property: &[&'a Value], schema: &Schema<'a>, strict: bool) -> Option<Option<String>> {
    let (alternatives, children) = (schema.alternatives(property), &element.children);
    let [takes_text, takes_array, takes_object] = [json!(""), json!([]), json!({})].map(|it| alternatives.allow(&it));
    if children.is_empty() && (takes_text || !element.text.trim().is_empty() || !takes_array && !takes_object) {
        return Some(None);
    }
    let is_array = children.iter().all(|child| child.key == ITEM) && (takes_array || !takes_object);
    let kind = if is_array { json!([]) } else { json!({}) };
    let branches = Vec::from_iter(alternatives.each().filter(|(_, own)| own.allow(&kind)).map(|(it, _)| it.clone()));
    if !is_array {
        return object(children, schema, &branches, strict).map(Some);
    }
    let parts = branches.first().into_iter().flat_map(|branch| &branch.0);
    let property = Vec::from_iter(parts.filter_map(|&part| part.get("items").filter(|it| !it.is_array())));
    let item = |child: &Element| {
        let json = nested(child, &property, schema, strict)?;
        Some(json.unwrap_or_else(|| untyped::typed(child.text, &property, schema, strict).0))
    };
    Some(Some(format!("[{}]", children.iter().map(item).collect::<Option<Vec<_>>>()?.join(", "))))
}

/// No value holds the token, so every marker counts.
#[derive(Clone)]
struct Unquoted;

impl Scanner for Unquoted {
    fn feed(&mut self, _: &str) {}

    fn in_value(&self) -> bool {
        false
    }

    fn has_markup(&self) -> bool {
        true
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
