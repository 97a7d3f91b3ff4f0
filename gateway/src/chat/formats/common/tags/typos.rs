//! Tags that are misspelt or missing, which would otherwise become part of a value.

use std::ops::Range;

use regex_automata::meta::Regex;
use spillway_grammar::{CodeQuotes, Quote, QuoteEnd};

use super::{Label, Tags};
use crate::chat::schema::Schema;

/// What a format's tags look like when they are misspelt.
pub struct Patterns {
    opener: Regex,
    function_end: Regex,
    any_tag: Regex,
    /// At the end of a value, where it does not begin as a closer.
    closer: Regex,
    closer_name: Regex,
}

impl Patterns {
    fn of(tags: &Tags) -> Self {
        let name = tags.function_end.trim_matches(['<', '/', '>']);
        let (space, word) = name.split_at(name.trim_end_matches(|letter: char| letter.is_ascii_alphabetic()).len());
        let words = [
            ("PARAMETER", format!("SPACE{}", spellings("param", "parameter"))),
            ("FUNCTION", format!("SPACE{}", spellings(&word[..4], word))),
            ("NAME", spellings("name", "name")),
            ("SPACE", format!("(?:{space})?")),
            ("WORD", word.into()),
        ];
        let regex =
            |pattern: &str| regex(&words.iter().fold(pattern.to_owned(), |it, (key, word)| it.replace(key, word)));
        Self {
            opener: regex(
                r#"^\s*<?[ /]*PARAMETER[ =:_]+(?:NAME ?= ?)?["']?([^\s"'<>]+)["']?(?: string="?(?:true|false)"?)? ?>"#,
            ),
            function_end: regex(
                r"(?:\n|</SPACEparameter>)((?:<[ \\]?/?|\[?/)FUNCTION(?:[ /]*[>\]]?)|SPACEWORD>|</SPACEWORD[ =]\S+>)\s*$",
            ),
            any_tag: regex(r"< ?/?PARAMETER(?:[ =:_][^<>\n]*)?>"),
            closer: regex(r"(?:(?:<[ \\]?/?|\[/)SPACEparam(?:eter)?s?[ /]*[>\]]?|(?m:^)/?SPACEparameter>)\s*$"),
            closer_name: regex("^PARAMETER"),
        }
    }
}

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// A pattern for a word in either case: cut `short`, or with one letter dropped, added, changed or swapped with the next.
pub fn spellings(short: &str, word: &str) -> String {
    let slips = (0..word.len()).map(|at| {
        let (head, letter, tail) = (&word[..at], &word[at..=at], &word[at + 1..]);
        let (next, rest) = tail.split_at(tail.len().min(1));
        format!("{head}(?:[a-z]?{tail}|{letter}[a-z]{tail}|{next}{letter}{rest})")
    });
    format!("(?i-u:{}|{short}s?)", Vec::from_iter(slips).join("|"))
}

impl Tags {
    fn patterns(&self) -> &Patterns {
        self.typos.get_or_init(|| Patterns::of(self))
    }

    /// The length and the key of what the text begins with, if that is a misspelt opener with a key of the schema's.
    pub(super) fn misspelt_opener<'a>(&self, text: &'a str, schema: &Schema) -> Option<(usize, &'a str)> {
        let mut found = self.patterns().opener.create_captures();
        self.patterns().opener.captures(text, &mut found);
        let (length, key) = (found.get_match()?.end(), &text[found.get_group(1)?.range()]);
        let is_misspelt = !text.trim_start().starts_with(self.parameter) || text[..length].contains("=name=");
        (is_misspelt && schema.describes(key)).then_some((length, key))
    }

    /// The place of a function's misspelt end that a body ends with, on a line of its own or after a value's closer.
    pub(super) fn misspelt_function_end(&self, body: &str) -> Option<Range<usize>> {
        let mut found = self.patterns().function_end.create_captures();
        self.patterns().function_end.captures(body, &mut found);
        found.get_group(1).map(|tag| tag.range()).filter(|tag| body[tag.clone()] != *self.function_end)
    }

    /// The end of the first tag in a parameter that is likelier to be the call's than the value's: it stands as markup
    /// does, outside Markdown's code, and has no partner. So a file in XML that has such tags is still a value.
    pub(super) fn stray_tag(&self, parameter: &str, schema: &Schema) -> Option<usize> {
        let mut unclosed = Vec::new();
        for found in self.patterns().any_tag.find_iter(&without_code(parameter)) {
            let (tag, rest) = (&parameter[found.range()], &parameter[found.end()..]);
            let is_mention = leads_mention(&parameter[..found.start()]);
            let is_opener = self.misspelt_opener(tag, schema).is_some();
            if !tag.contains("</") || is_opener {
                let is_stray = !is_mention && (tag[1..] == self.parameter_end[2..] || is_opener);
                unclosed.extend((!tag.ends_with("/>")).then_some(is_stray.then_some(found.end())));
            } else if unclosed.pop().is_none() && tag == self.parameter_end {
                let after = rest.trim_start_matches([' ', '\t']);
                let begins_more = rest.starts_with(|next: char| next.is_alphanumeric() || next == '<');
                let closes_more = rest.starts_with("</") && rest.chars().find(|&next| "=>".contains(next)) != Some('=');
                let ends_value = !is_mention && (after.starts_with(['\r', '\n']) || begins_more && !closes_more);
                if ends_value || rest.trim().is_empty() || self.misspelt_opener(rest, schema).is_some() {
                    return Some(found.end());
                }
            }
        }
        unclosed.into_iter().flatten().next()
    }

    /// Where the closer belongs in an unclosed parameter, if only one place will do: before the next tag, which must
    /// stand as markup does. The range holds the closer if that was misspelt.
    pub(super) fn missing_closer(&self, parameter: &str, is_closed: bool, schema: &Schema) -> Option<Range<usize>> {
        let end = match self.among(parameter).next() {
            Some((at, tag)) if tag == self.function_end => at,
            Some((at, tag))
                if tag == self.parameter && parameter[..at].trim_end_matches([' ', '\t']).ends_with('\n') =>
            {
                schema.describes(Label::of(&parameter[at + tag.len()..]).name).then_some(at)?
            }
            // With no closer of any kind, the value may be unfinished.
            None if is_closed => parameter.len(),
            _ => return None,
        };
        let Label { name: key, rest: value, .. } = Label::of(&parameter[..end]);
        if ends_in_fence(value) || value.contains(self.opener) || value.contains(self.closer) {
            return None;
        }
        let Patterns { closer, closer_name, .. } = self.patterns();
        if let Some(found) = closer.find(value).filter(|found| !value[found.range()].starts_with("</")) {
            return Some(end - found.len()..end);
        }
        let kept = match before_closer(value, key, |name| closer_name.is_match(name))? {
            // Where the value ends and such a closer begins is anyone's guess.
            kept if kept.trim_end().ends_with("parameter>") && last_closer(kept).is_none() => return None,
            // A blank line may be the value's, or the place of the function's end.
            kept if end == parameter.len() && !self.pads_values() && kept.ends_with("\n\n") => return None,
            kept if kept == value && !self.pads_values() => without_indented_line_break(kept),
            kept => kept,
        };
        Some(end - (value.len() - kept.len())..end)
    }
}

/// Whether a tag after this text is likelier to be mentioned than meant.
pub fn leads_mention(text: &str) -> bool {
    text.ends_with([' ', '\t', '"', '\'', '`'])
}

pub fn ends_in_fence(text: &str) -> bool {
    let mut quotes = CodeQuotes::default();
    quotes.feed(text);
    quotes.open() == Some(Quote::Fence)
}

/// A value that lacks its closer, less any wrong one that it ends with. Absent if its last tag may be either's.
pub fn before_closer<'a>(value: &'a str, key: &str, is_closer: impl Fn(&str) -> bool) -> Option<&'a str> {
    if value.trim_end().ends_with(&format!("<{key}>")) {
        return None;
    }
    let Some(name) = last_closer(value) else { return Some(value) };
    match (name == key || is_closer(name), value.contains(&format!("<{name}"))) {
        (true, false) => Some(&value[..value.rfind("</")?]),
        (false, true) => Some(value),
        _ => None,
    }
}

/// The name in the closing tag that a text ends with, whether or not that has its `>`.
fn last_closer(text: &str) -> Option<&str> {
    let (_, tail) = text.trim_end().rsplit('\n').next()?.rsplit_once("</")?;
    tail.find('>').is_none_or(|at| at + 1 == tail.len()).then(|| tail.trim_end_matches('>').trim())
}

/// The text before the line on which the next tag stands.
fn without_indented_line_break(text: &str) -> &str {
    text.trim_end_matches([' ', '\t']).strip_suffix('\n').unwrap_or(text)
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
