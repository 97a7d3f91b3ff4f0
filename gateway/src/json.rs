//! JSON as clients write it.

use serde_json::Value;

/// serde_json's limit, which keeps the stack from overflowing.
const MAX_DEPTH: usize = 127;
const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Reads half a surrogate pair as U+FFFD: JavaScript leaves one wherever it cuts a string inside an emoji. An error
/// completes a sentence about the text.
pub fn parse(json: &[u8]) -> Result<Value, String> {
    serde_json::from_slice(json).or_else(|_| serde_json::from_slice(&without_lone_surrogates(json))).map_err(|error| {
        if error.to_string().starts_with("recursion limit") {
            format!("is nested more than {MAX_DEPTH} levels deep")
        } else {
            format!("is not valid JSON in UTF-8: {error}")
        }
    })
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
