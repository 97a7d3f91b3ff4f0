//! What the crate's tests share.

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

pub fn seeded() -> Config {
    Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A tokenizer.json whose token N is the byte N, with the special token `<end>` at 256.
pub fn byte_level_tokenizer() -> Value {
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let vocab: Value = letters().into_iter().zip(0..).collect();
    json!({
        "added_tokens": [{"id": 256, "content": "<end>", "special": true,
                          "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "pre_tokenizer": stage,
        "decoder": stage,
        "model": {"type": "BPE", "merges": [], "vocab": vocab},
    })
}

/// GPT-2's letter for each byte. Printable Latin-1 stands for itself, and the rest follow in order from U+0100.
pub fn letters() -> [char; 256] {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xa1..=0xac | 0xae..) => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    })
}
