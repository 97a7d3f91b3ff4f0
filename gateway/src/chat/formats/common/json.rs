//! JSON as models write it: also with Python's quotes and constants, raw line breaks in strings, and trailing commas.

use std::collections::HashSet;
use std::str::Chars;

use serde_json::Value;

use crate::chat::formats;

/// Follows strings and brackets as text arrives.
#[derive(Clone, Default)]
pub struct Scanner {
    depth: usize,
    quote: Option<u8>,
    is_escaped: bool,
    previous: u8,
    /// Something other than whitespace has followed the first value.
    has_overrun: bool,
    has_value: bool,
}

impl formats::Scanner for Scanner {
    fn has_overrun(&self) -> bool {
        self.has_overrun
    }

    fn boxed_clone(&self) -> Box<dyn formats::Scanner> {
        Box::new(self.clone())
    }

    fn in_value(&self) -> bool {
        self.quote.is_some()
    }

    fn feed(&mut self, text: &str) {
        for byte in text.bytes() {
            if let Some(quote) = self.quote {
                self.quote = Some(quote).filter(|_| self.is_escaped || byte != quote);
                self.is_escaped = byte == b'\\' && !self.is_escaped;
                continue;
            }
            if byte.is_ascii_whitespace() {
                continue;
            }
            self.has_overrun |= self.has_value;
            match byte {
                b'{' | b'[' => self.depth += 1,
                _ if self.depth == 0 => {}
                b'}' | b']' => {
                    self.depth -= 1;
                    self.has_value |= self.depth == 0;
                }
                b'"' => self.quote = Some(byte),
                // Anywhere else it is an apostrophe.
                b'\'' if b"{[,:".contains(&self.previous) => self.quote = Some(byte),
                _ => {}
            }
            self.previous = byte;
        }
    }
}

/// The object or array that the text begins with, as JSON, and what follows it. Valid JSON stays as it was written.
/// An object that repeats a key has two readings, and so none.
pub fn leading(text: &str) -> Option<(String, &str)> {
    let mut letters = Some(text.trim_start()).filter(|text| text.starts_with(['{', '[', '(']))?.chars();
    let mut json = String::new();
    let mut brackets: Vec<Bracket> = Vec::new();
    loop {
        let before = letters.as_str();
        match letters.next()? {
            opener @ ('{' | '[' | '(') => {
                brackets.push(Bracket { opener, keys: HashSet::new(), has_comma: false });
                json.push(if opener == '(' { '[' } else { opener });
            }
            closer @ ('}' | ']' | ')') => {
                match (brackets.pop()?, closer) {
                    (Bracket { opener: '{', .. }, '}') | (Bracket { opener: '[', .. }, ']') => json.push(closer),
                    // Without a comma, Python's parentheses make no tuple.
                    (Bracket { opener: '(', has_comma, .. }, ')') if has_comma || json.ends_with('[') => json.push(']'),
                    _ => return None,
                }
                if brackets.is_empty() {
                    // It has to parse in full, or the client could not send it back.
                    return serde_json::from_str::<Value>(&json).is_ok().then_some((json, letters.as_str()));
                }
            }
            ',' => {
                brackets.last_mut()?.has_comma = true;
                let is_trailing = letters.as_str().trim_start().starts_with(['}', ']', ')']);
                json.extend((!is_trailing).then_some(','));
            }
            quote @ ('"' | '\'') => {
                let string = string(&mut letters, quote)?;
                let is_key = letters.as_str().trim_start().starts_with(':');
                if is_key && !brackets.last_mut()?.keys.insert(serde_json::from_str(&string).ok()?) {
                    return None;
                }
                json += &string;
            }
            letter => match CONSTANTS.iter().find_map(|(python, json)| Some((before.strip_prefix(python)?, json))) {
                Some((rest, constant)) => {
                    json += constant;
                    letters = rest.chars();
                }
                None => json.push(letter),
            },
        }
    }
}

/// The text as JSON, if all of it is an object or an array.
pub fn whole(text: &str) -> Option<String> {
    leading(text).filter(|(_, rest)| rest.trim().is_empty()).map(|(json, _)| json)
}

pub const CONSTANTS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

struct Bracket {
    opener: char,
    keys: HashSet<String>,
    has_comma: bool,
}

/// The rest of a string, as a whole JSON string. An escape that neither language has is left for validation to refuse.
pub fn string(letters: &mut Chars, quote: char) -> Option<String> {
    let mut json = String::from('"');
    loop {
        match letters.next()? {
            letter if letter == quote => return Some(json + "\""),
            '"' => json += "\\\"",
            '\\' => match letters.next()? {
                '\'' => json.push('\''),
                // In double quotes these could as well be a path or a regular expression with too few backslashes.
                'x' if quote == '\'' => json += "\\u00",
                '/' if quote == '\'' => return None,
                escaped => json.extend(['\\', escaped]),
            },
            control @ ..' ' => json += Value::from(control.to_string()).to_string().trim_matches('"'),
            letter => json.push(letter),
        }
    }
}
