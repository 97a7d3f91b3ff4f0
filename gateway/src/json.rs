//! JSON as clients write it.

use std::borrow::Cow;
use std::sync::LazyLock;

use serde_json::Value;

/// serde_json's limit, which keeps the stack from overflowing.
const MAX_DEPTH: usize = 127;
/// Once parsed and rendered, a value takes hundreds of bytes however short it is written.
const MAX_VALUES: usize = 1 << 18;
/// So many token ids count as one value.
const IDS_PER_VALUE: usize = 8;
/// An `f64` keeps any decimal of this many digits.
const EXACT_DIGITS: usize = 15;
const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Stand around the digits in the string that holds a long number. They are random, so no client's text has them.
static NUMBER_MARKS: LazyLock<[String; 2]> =
    LazyLock::new(|| [(); 2].map(|()| format!("n{:032x}", fastrand::u128(..))));

/// Reads texts that share one limit on values. An error completes a sentence about the text.
///
/// Half a surrogate pair reads as U+FFFD: JavaScript leaves one wherever it cuts a string inside an emoji. In a
/// conversation, a number that [`Value`] would round reads as a string, which [`restore_numbers`] undoes.
#[derive(Default)]
pub struct JsonReader {
    /// In token ids.
    spent: usize,
}

impl JsonReader {
    pub fn body(&mut self, json: &[u8]) -> Result<Value, String> {
        self.read(json, false)
    }

    pub fn arguments(&mut self, json: &str) -> Result<Value, String> {
        self.read(json.as_bytes(), true)
    }

    fn read(&mut self, json: &[u8], is_history: bool) -> Result<Value, String> {
        let json = self.scan(json, is_history)?;
        let value = serde_json::from_slice(&json).or_else(|_| serde_json::from_slice(&without_lone_surrogates(&json)));
        value.map_err(|error| format!("is not valid JSON in UTF-8: {error}"))
    }

    /// Checks the limits before anything is allocated, and puts the long numbers in strings.
    fn scan<'a>(&mut self, json: &'a [u8], is_history: bool) -> Result<Cow<'a, [u8]>, String> {
        let (mut marked, mut done, mut at, mut depth) = (Vec::new(), 0, 0, 0_usize);
        // The last string at the top, which is the name of the field that is being read.
        let mut field: &[u8] = b"";
        let mut in_ids = false;
        while let Some(&byte) = json.get(at) {
            let start = at;
            at += 1;
            match byte {
                b'"' => {
                    while let Some(&inner) = json.get(at).filter(|&&inner| inner != b'"') {
                        at += if inner == b'\\' { 2 } else { 1 };
                    }
                    field = if depth == 1 { json.get(start + 1..at).unwrap_or_default() } else { field };
                    in_ids = depth == 1 && !is_history && matches!(field, b"prompt" | b"tokens");
                    at += 1;
                }
                b'{' | b'[' => (depth, self.spent) = (depth + 1, self.spent + IDS_PER_VALUE),
                b'}' | b']' => depth = depth.saturating_sub(1),
                b',' => self.spent += if in_ids { 1 } else { IDS_PER_VALUE },
                b'-' | b'0'..=b'9' => {
                    at += json[at..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                    if (is_history || matches!(field, b"messages" | b"input")) && is_long_number(&json[start..at]) {
                        let [open, close] = NUMBER_MARKS.each_ref().map(String::as_bytes);
                        marked.extend([&json[done..start], b"\"", open, &json[start..at], close, b"\""].concat());
                        done = at;
                    }
                }
                _ => {}
            }
            if depth > MAX_DEPTH {
                return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            if self.spent > MAX_VALUES * IDS_PER_VALUE {
                return Err(format!(
                    "has more than {MAX_VALUES} JSON values, where {IDS_PER_VALUE} token ids count as one"
                ));
            }
        }
        Ok(if done == 0 { json.into() } else { [&marked, &json[done..]].concat().into() })
    }
}

fn is_long_number(text: &[u8]) -> bool {
    text.len() > EXACT_DIGITS && serde_json::from_slice::<Value>(text).is_ok_and(|number| number.is_f64())
        || text.len() > f64::MAX_10_EXP as usize && text[1..].iter().all(u8::is_ascii_digit)
}

/// Turns the strings that hold long numbers back into those numbers, in any text that was made of them.
pub fn restore_numbers(text: String) -> String {
    let [open, close] = &*NUMBER_MARKS;
    if !text.contains(open) {
        return text;
    }
    ["\"", "'", ""]
        .iter()
        .fold(text, |text, quote| text.replace(&[quote, &**open].concat(), "").replace(&[&**close, quote].concat(), ""))
}

/// Keeps the length, so that an error still has its place.
fn without_lone_surrogates(json: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut repaired, mut at) = (json.to_vec(), 0);
    while at < json.len() {
        at += match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + ESCAPE_BYTES), Some(0xdc00..=0xdfff)) => 2 * ESCAPE_BYTES,
            Some(0xd800..=0xdfff) => {
                repaired[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
    repaired
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    fn parse(json: &[u8]) -> Result<Value, String> {
        JsonReader::default().body(json)
    }

    #[test]
    fn any_number_in_a_conversation_keeps_its_value() {
        proptest!(seeded(), |(number in r"-?[1-9][0-9]{15,40}(\.[0-9]{1,30}(e-?[0-9]{1,2})?)?")| {
            let json = format!(r#"{{"messages":[{{"a\"":{number},"b":"{number}"}}],"top_p":0.5}}"#);
            prop_assert_eq!(restore_numbers(parse(json.as_bytes()).unwrap().to_string()), json);
        });
        assert!(parse(br#"{"messages": [], "top_p": 0.70000000000000001}"#).unwrap()["top_p"].is_f64());
    }

    #[test]
    fn values_are_limited_and_token_ids_count_for_less() {
        let list = |field: &str| format!(r#"{{"{field}": [[{}0]]}}"#, "0,".repeat(MAX_VALUES));
        assert!(parse(list("prompt").as_bytes()).is_ok());
        assert!(parse(list("messages").as_bytes()).unwrap_err().contains("262144 JSON values"));
    }

    #[test]
    fn any_escaped_utf16_reads_as_a_lossy_decoder_reads_it() {
        let units = prop::collection::vec(prop::sample::select(vec![0xd83d, 0xde00, 0xdbff, 0xdc00, 0x5c, 0xe9]), 0..8);
        proptest!(seeded(), |(units in units)| {
            let escaped: String = units.iter().map(|unit: &u16| format!(r"\u{unit:04X}")).collect();
            let (json, text) = (format!(r#"{{"{escaped}": "\\ud83d{escaped}\n"}}"#), String::from_utf16_lossy(&units));
            prop_assert_eq!(parse(json.as_bytes()), Ok(json!({&text: format!("\\ud83d{text}\n")})));
        });
    }

    #[test]
    fn an_error_says_what_is_wrong() {
        let nested = |depth| parse(["[".repeat(depth), "]".repeat(depth)].concat().as_bytes());
        assert!(nested(MAX_DEPTH).is_ok());
        assert_eq!(nested(MAX_DEPTH + 1).unwrap_err(), "is nested more than 127 levels deep");
        for broken in [r#""\ud83d\"#, r#""\ud83"#, r#"["\ud83d",]"#] {
            assert!(parse(broken.as_bytes()).unwrap_err().starts_with("is not valid JSON"), "{broken}");
        }
    }
}
