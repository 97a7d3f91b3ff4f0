//! Turns a custom tool's grammar into one regular expression.
//!
//! Most formats put the tool's input in a JSON string. llguidance can match a regex through JSON's escapes, but not a
//! grammar, so rules are inlined and recursion is refused.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

const MAX_REGEX_BYTES: usize = 64 << 10;
/// Of rules and brackets inside each other. It bounds the stack.
const MAX_DEPTH: usize = 64;

/// The terminals of Lark's `common` library that can be imported.
const COMMON: [(&str, &str); 19] = [
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9A-Fa-f]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("FLOAT", r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_NUMBER", r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[A-Za-z]"),
    ("WORD", "[A-Za-z]+"),
    ("CNAME", "[A-Za-z_][A-Za-z0-9_]*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
];

/// A comment, a string, a regex, a name or a number, or punctuation.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?://|#).*|"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\]|\\.)+/[a-z]*|%?[A-Za-z0-9_]+|\.\.|->|\n|\S"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// The regex as a group with no anchors. An error completes "cannot be enforced:".
pub fn from_regex(regex: &str) -> Result<String, String> {
    if regex.len() > MAX_REGEX_BYTES {
        return Err(too_large());
    }
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    let is_unescaped = |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    let regex = regex.strip_suffix('$').filter(is_unescaped).unwrap_or(regex);
    match syntax::parse(regex) {
        Ok(_) => Ok(format!("(?:{regex})")),
        Err(error) => Err(format!("it has a regex with an {}", error.to_string().lines().last().unwrap_or("error"))),
    }
}

/// As [`from_regex`], for the rule `start` of a Lark grammar.
pub fn from_lark(lark: &str) -> Result<String, String> {
    if lark.len() > MAX_REGEX_BYTES {
        return Err(too_large());
    }
    let tokens = TOKEN.find_iter(lark).map(|found| &lark[found.range()]);
    let mut tokens: Vec<_> = tokens.filter(|token| !token.starts_with("//") && !token.starts_with('#')).collect();
    tokens.dedup_by(|next, last| (*last, *next) == ("\n", "\n"));
    let mut grammar = Grammar::default();
    let mut ignored = Vec::new();
    // A line that begins with `|` continues the one before.
    let joined = tokens.iter().enumerate().filter(|&(at, &token)| token != "\n" || tokens.get(at + 1) != Some(&"|"));
    let tokens: Vec<_> = joined.map(|(_, &token)| token).collect();
    for line in tokens.split(|&token| token == "\n") {
        match line {
            [] => {}
            ["%ignore", body @ ..] => ignored.push(body),
            ["%import", "common", ".", name] => grammar.import(name, name)?,
            ["%import", "common", ".", name, "->", alias] => grammar.import(name, alias)?,
            ["%import", "common", "(", names @ .., ")"] => {
                names.iter().step_by(2).try_for_each(|name| grammar.import(name, name))?;
            }
            ["?" | "!", name, ":", body @ ..] | [name, ":", body @ ..] | [name, ".", _, ":", body @ ..] => {
                grammar.definitions.insert(name, body);
            }
            _ => return Err(unexpected(line)),
        }
    }
    let ignored: Vec<_> = ignored.into_iter().map(|body| grammar.body(body, true, 0)).collect::<Result<_, _>>()?;
    if !ignored.is_empty() {
        grammar.gap = format!("(?:{})*", ignored.join("|"));
    }
    Ok(format!("(?:{}{})", grammar.named("start", 0)?, grammar.gap))
}

#[derive(Default)]
struct Grammar<'a> {
    /// The tokens of each rule and terminal. One is taken out while it is being inlined.
    definitions: HashMap<&'a str, &'a [&'a str]>,
    regexes: HashMap<&'a str, String>,
    /// Of all the regexes, as many rules may each repeat a long one.
    bytes: usize,
    /// What `%ignore` allows before each terminal of a rule.
    gap: String,
}

impl<'a> Grammar<'a> {
    fn import(&mut self, name: &str, alias: &'a str) -> Result<(), String> {
        let (_, regex) = COMMON.iter().find(|known| known.0 == name).ok_or_else(|| unexpected(&[name]))?;
        self.regexes.insert(alias, format!("(?:{regex})"));
        Ok(())
    }

    fn named(&mut self, name: &'a str, depth: usize) -> Result<String, String> {
        if let Some(regex) = self.regexes.get(name) {
            return Ok(regex.clone());
        }
        let body = self.definitions.remove(name).ok_or_else(|| format!("`{name}` is recursive or is not defined"))?;
        let regex = self.body(body, is_terminal(name), depth)?;
        self.bytes += regex.len();
        if self.bytes > MAX_DEPTH * MAX_REGEX_BYTES {
            return Err(too_large());
        }
        self.regexes.insert(name, regex.clone());
        Ok(regex)
    }

    fn body(&mut self, mut tokens: &'a [&'a str], in_terminal: bool, depth: usize) -> Result<String, String> {
        let regex = self.alternatives(&mut tokens, in_terminal, depth)?;
        if tokens.is_empty() { Ok(regex) } else { Err(unexpected(tokens)) }
    }

    /// Takes the tokens up to a closing bracket, and gives a group.
    fn alternatives(&mut self, tokens: &mut &'a [&'a str], in_terminal: bool, depth: usize) -> Result<String, String> {
        let mut regex = String::from("(?:");
        loop {
            if depth > MAX_DEPTH || regex.len() > MAX_REGEX_BYTES {
                return Err(too_large());
            }
            match *tokens {
                [] | [")" | "]", ..] => return Ok(regex + ")"),
                ["->", _, rest @ ..] => *tokens = rest,
                ["|", rest @ ..] => (regex, *tokens) = (regex + "|", rest),
                _ => {
                    regex += &self.atom(tokens, in_terminal, depth + 1)?;
                    regex += &repetition(tokens)?;
                }
            }
        }
    }

    /// Gives a group.
    fn atom(&mut self, tokens: &mut &'a [&'a str], in_terminal: bool, depth: usize) -> Result<String, String> {
        let (terminal, rest) = match *tokens {
            [opener @ ("(" | "["), rest @ ..] => {
                *tokens = rest;
                let group = self.alternatives(tokens, in_terminal, depth)?;
                return match (*opener, tokens.split_off_first().copied()) {
                    ("(", Some(")")) => Ok(group),
                    ("[", Some("]")) => Ok(format!("(?:{group}?)")),
                    _ => Err(format!("it has a `{opener}` that is not closed")),
                };
            }
            [first, "..", last, rest @ ..] => (from_regex(&format!("[{}-{}]", string(first)?, string(last)?))?, rest),
            [token, rest @ ..] if token.starts_with('"') => match token.strip_suffix('i') {
                Some(quoted) => (format!("(?i:{})", string(quoted)?), rest),
                None => (format!("(?:{})", string(token)?), rest),
            },
            [token, rest @ ..] if token.starts_with('/') => {
                let (regex, flags) = token[1..].rsplit_once('/').ok_or_else(|| unexpected(tokens))?;
                (from_regex(&format!("(?{flags}:{})", from_regex(regex)?))?, rest)
            }
            [name, rest @ ..] if is_terminal(name) => (self.named(name, depth)?, rest),
            [name, rest @ ..] if name.starts_with(|letter: char| letter.is_ascii_lowercase() || letter == '_') => {
                *tokens = rest;
                return self.named(name, depth);
            }
            _ => return Err(unexpected(tokens)),
        };
        *tokens = rest;
        Ok(if in_terminal || self.gap.is_empty() { terminal } else { format!("(?:{}{terminal})", self.gap) })
    }
}

/// Takes the operator that follows an atom, if one does.
fn repetition<'a>(tokens: &mut &'a [&'a str]) -> Result<String, String> {
    let (operator, rest) = match *tokens {
        [operator @ ("?" | "*" | "+"), rest @ ..] => (operator.to_string(), rest),
        ["~", min, "..", max, rest @ ..] | ["{", min, ",", max, "}", rest @ ..] => (format!("{{{min},{max}}}"), rest),
        ["~", count, rest @ ..] | ["{", count, "}", rest @ ..] => (format!("{{{count}}}"), rest),
        ["{", min, ",", "}", rest @ ..] => (format!("{{{min},}}"), rest),
        rest => (String::new(), rest),
    };
    if !operator.chars().all(|letter| letter.is_ascii_digit() || "?*+{,}".contains(letter)) {
        return Err(unexpected(tokens));
    }
    *tokens = rest;
    Ok(operator)
}

/// The regex for a quoted string.
fn string(quoted: &str) -> Result<String, String> {
    let text: String = serde_json::from_str(quoted).map_err(|_| unexpected(&[quoted]))?;
    let escape = |letter: char| match letter {
        '<' | '>' => letter.to_string(),
        _ if letter.is_ascii_punctuation() => format!(r"\{letter}"),
        _ => letter.to_string(),
    };
    Ok(text.chars().map(escape).collect())
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|letter: char| letter.is_ascii_uppercase())
}

fn unexpected(tokens: &[&str]) -> String {
    format!("`{:.80}` is not supported in a Lark grammar", tokens.join(" "))
}

fn too_large() -> String {
    format!("as one regex it is larger than {MAX_REGEX_BYTES} bytes, or nested more than {MAX_DEPTH} levels deep")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_grammar_becomes_a_regex_of_the_same_language() {
        let cases: [(&str, &[&str], &[&str]); 5] = [
            (
                "start: \"a.\" (b | \"c\"i)+ [\"!\"] // so\n\n?b: /x\\/y/ -> it\n\n  | \"<\"",
                &["a.C<", "a.x/y!"],
                &["a.", "axc"],
            ),
            ("start: N~2..3 \"-\"{2}\nN.2: \"0\"..\"3\"", &["03--", "123--"], &["0--", "04--", "00-"]),
            ("start: INT (\"+\" INT)*\n%import common (INT, WS)\n%ignore WS", &["1 + 23 ", "1+2"], &["1 2", "+"]),
            ("start: A LF\nA: /^a|b$/i\n%import common.LF", &["A\n", "b\n"], &["a", "ab\n"]),
            ("start: | \"a\"", &["", "a"], &["aa"]),
        ];
        for (lark, fits, misfits) in cases {
            let regex = Regex::new(&format!("^{}$", from_lark(lark).unwrap())).unwrap();
            assert!(fits.iter().all(|text| regex.is_match(*text)), "{lark}");
            assert!(!misfits.iter().any(|text| regex.is_match(*text)), "{lark}");
        }
    }

    #[test]
    fn what_has_no_regex_is_refused_with_its_cause() {
        let doubling: String = (0..40).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)).collect();
        let cases = [
            ("start: \"(\" start \")\" | \"a\"".into(), "`start` is recursive"),
            ("start: /a)|(b/".into(), "unopened group"),
            ("start: \"a\"\n%declare B".into(), "`%declare B` is not supported"),
            ("start: <[7]>".into(), "is not supported"),
            (format!("start: r0\n{doubling}r40: \"a\""), "larger than"),
            (format!("start: {}", "(".repeat(9999)), "levels deep"),
        ];
        for (lark, cause) in cases {
            assert!(from_lark(&lark).unwrap_err().contains(cause), "{lark}");
        }
    }

    #[test]
    fn no_text_causes_a_panic() {
        proptest!(seeded(), |(body in r#"([()\[\]{}|?*+~,:"/\\ \néA1i]|\.\.|->|start|"a"|/a/){0,12}"#)| {
            drop(from_lark(&format!("start: {body}")));
        });
    }
}
