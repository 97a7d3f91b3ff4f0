//! Tags that are misspelt or missing, which would otherwise become part of a value.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use spillway_grammar::{CodeQuotes, Quote, QuoteEnd};

use super::{CLOSER, FUNCTION_END, Label, OPENER, PARAMETER, PARAMETER_END, tags};
use crate::chat::schema::Schema;

fn regex(pattern: &str) -> Regex {
    let pattern = pattern.replace("PARAMETER", &spellings("param", "parameter"));
    Regex::new(&pattern.replace("FUNCTION", &spellings("func", "function"))).expect("the pattern is valid")
}

/// A pattern for a word in either case: cut `short`, or with one letter dropped, added, changed or swapped with the next.
fn spellings(short: &str, word: &str) -> String {
    let slips = (0..word.len()).map(|at| {
        let (head, letter, tail) = (&word[..at], &word[at..=at], &word[at + 1..]);
        let (next, rest) = tail.split_at(tail.len().min(1));
        format!("{head}(?:[a-z]?{tail}|{letter}[a-z]{tail}|{next}{letter}{rest})")
    });
    format!("(?i-u:{}|{short}s?)", Vec::from_iter(slips).join("|"))
}

/// The length and the key of what the text begins with, if that is a misspelt `<parameter=KEY>` of the schema's.
pub fn misspelt_opener<'a>(text: &'a str, schema: &Schema) -> Option<(usize, &'a str)> {
    static TAG: LazyLock<Regex> =
        LazyLock::new(|| regex(r#"^\s*<?[ /]*PARAMETER[ =:_]+(?:name ?= ?)?["']?([^\s"'<>]+)["']? ?>"#));
    let mut found = TAG.create_captures();
    TAG.captures(text, &mut found);
    let (length, key) = (found.get_match()?.end(), &text[found.get_group(1)?.range()]);
    let is_misspelt = !text.trim_start().starts_with(PARAMETER) || text[..length].contains("=name=");
    (is_misspelt && schema.describes(key)).then_some((length, key))
}

/// The place of a misspelt `</function>` that a body ends with, on a line of its own or after a value's closer.
pub fn misspelt_function_end(body: &str) -> Option<Range<usize>> {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"(?:\n|</parameter>)((?:<[ \\]?/?|\[?/)FUNCTION(?:[ /]*[>\]]?)|function>|</function=\S+>)\s*$")
    });
    let mut found = TAG.create_captures();
    TAG.captures(body, &mut found);
    found.get_group(1).map(|tag| tag.range()).filter(|tag| body[tag.clone()] != *FUNCTION_END)
}

/// The end of the first tag in a parameter that is likelier to be the call's than the value's: it stands as markup
/// does, outside Markdown's code, and has no partner. So a file in XML that has such tags is still a value.
pub fn stray_tag(parameter: &str, schema: &Schema) -> Option<usize> {
    static TAG: LazyLock<Regex> = LazyLock::new(|| regex(r"< ?/?PARAMETER(?:[ =:_][^<>\n]*)?>"));
    let mut unclosed = Vec::new();
    for found in TAG.find_iter(&without_code(parameter)) {
        let (tag, rest) = (&parameter[found.range()], &parameter[found.end()..]);
        let is_mention = parameter[..found.start()].ends_with([' ', '\t', '"', '\'', '`']);
        if !tag.contains("</") || misspelt_opener(tag, schema).is_some() {
            let is_stray = !is_mention && (tag == "<parameter>" || misspelt_opener(tag, schema).is_some());
            unclosed.extend((!tag.ends_with("/>")).then_some(is_stray.then_some(found.end())));
        } else if unclosed.pop().is_none() && tag == PARAMETER_END {
            let after = rest.trim_start_matches([' ', '\t']);
            let begins_more = rest.starts_with(|next: char| next.is_alphanumeric() || next == '<');
            let closes_more = rest.starts_with("</") && rest.chars().find(|&next| "=>".contains(next)) != Some('=');
            let ends_value = !is_mention && (after.starts_with(['\r', '\n']) || begins_more && !closes_more);
            if ends_value || rest.trim().is_empty() || misspelt_opener(rest, schema).is_some() {
                return Some(found.end());
            }
        }
    }
    unclosed.into_iter().flatten().next()
}

/// The text with its closed code spans and fences blanked out.
fn without_code(text: &str) -> Vec<u8> {
    let (mut quotes, mut bytes, mut start) = (CodeQuotes::default(), text.as_bytes().to_vec(), 0);
    for (at, byte) in text.bytes().chain([b'\n']).enumerate() {
        let end = quotes.push(byte);
        if end == Some(QuoteEnd::Closed) {
            bytes[start..at].fill(b'\n');
        }
        if end.is_some() || quotes.open().is_none() {
            start = at;
        }
    }
    bytes
}

/// Where `</parameter>` belongs in an unclosed parameter, if only one place will do: before the next tag, which must
/// stand as markup does. The range holds the closer if that was misspelt.
pub fn missing_closer(parameter: &str, is_closed: bool, schema: &Schema) -> Option<Range<usize>> {
    let end = match tags(parameter).next() {
        Some((at, FUNCTION_END)) => at,
        Some((at, PARAMETER)) if parameter[..at].trim_end_matches([' ', '\t']).ends_with('\n') => {
            schema.describes(Label::of(&parameter[at + PARAMETER.len()..]).name).then_some(at)?
        }
        // With no closer of any kind, the value may be unfinished.
        None if is_closed => parameter.len(),
        _ => return None,
    };
    let Label { name: key, rest: value, .. } = Label::of(&parameter[..end]);
    let mut quotes = CodeQuotes::default();
    quotes.feed(value);
    if quotes.open() == Some(Quote::Fence) || value.contains(OPENER) || value.contains(CLOSER) {
        return None;
    }
    static MISSPELT: LazyLock<Regex> =
        LazyLock::new(|| regex(r"(?:(?:<[ \\]?/?|\[/)param(?:eter)?s?[ /]*[>\]]?|(?m:^)/?parameter>)\s*$"));
    if let Some(found) = MISSPELT.find(value).filter(|found| !value[found.range()].starts_with("</")) {
        return Some(end - found.len()..end);
    }
    if value.trim_end().ends_with(&format!("<{key}>")) {
        return None;
    }
    let last_line = value.trim_end().rsplit('\n').next()?;
    let is_tag = |(_, tail): &(&str, &str)| tail.find('>').is_none_or(|at| at + 1 == tail.len());
    let Some((_, tail)) = last_line.rsplit_once("</").filter(is_tag) else {
        // Where the value ends and such a closer begins is anyone's guess.
        return (!last_line.ends_with("parameter>")).then_some(end..end);
    };
    static CLOSER_NAME: LazyLock<Regex> = LazyLock::new(|| regex("^PARAMETER"));
    let name = tail.trim_end_matches('>').trim();
    let is_opened = value.contains(&format!("<{name}"));
    match (name == key || CLOSER_NAME.is_match(name), is_opened) {
        (true, false) => Some(parameter[..end].rfind("</")?..end),
        (false, true) => Some(end..end),
        _ => None,
    }
}
