//! The model metadata in a file's metadata.

use serde_json::{Value, json};
use spillway_checkpoint::{ModelMetadata, Result};

use super::file::File;
use crate::folder::assert_refused;

fn metadata(keys: Value) -> Result<ModelMetadata> {
    File::new("llama").with(keys).open()?.model_metadata()
}

#[test]
fn stop_tokens_padding_and_defaults() {
    let metadata = metadata(json!({
        "tokenizer.ggml.tokens": ["a", "b", "ab", "</s>", "<|end|>", "<|call|>", "<|im_end|>", "[PAD7]", "[PAD8]"],
        "tokenizer.ggml.token_type": [1, 1, 1, 3, 3, 3, 1, 4, 5],
        "tokenizer.ggml.eos_token_id": 3, "tokenizer.ggml.eot_token_id": 1, "tokenizer.ggml.bos_token_id": u32::MAX,
        "tokenizer.chat_template": "a\r\nb", "general.sampling.temp": 0.5, "general.sampling.top_k": 20,
    }));
    let metadata = metadata.unwrap();
    assert_eq!((metadata.vocabulary, metadata.stop_ids), (7, vec![1, 3, 5]));
    assert_eq!(metadata.special_tokens, [("eos_token".into(), "</s>".into())].into());
    assert_eq!(metadata.chat_template.as_deref(), Some("a\nb"));
    assert_eq!((metadata.temperature, metadata.top_k, metadata.top_p), (Some(0.5), Some(20), None));
}

#[test]
fn further_stop_tokens_and_a_template_for_tools_count() {
    let found = metadata(json!({
        "tokenizer.ggml.eos_token_ids": [0, 2], "tokenizer.chat_template": "plain", "tokenizer.chat_template.rag": "rag",
        "tokenizer.chat_template.tool_use": "with tools",
    }));
    let ModelMetadata { stop_ids, chat_template, .. } = found.unwrap();
    assert!(stop_ids.contains(&0) && stop_ids.contains(&2), "{stop_ids:?}");
    let expected = "{% if tools %}\nwith tools{{ '' }}{% else %}\nplain{{ '' }}{% endif %}";
    assert_eq!(chat_template.unwrap(), expected);
}

#[test]
fn a_normalizer_that_is_not_implemented_is_refused() {
    for key in ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.nfkc"] {
        assert_refused(metadata(json!({key: true})), &[key]);
        metadata(json!({key: false})).unwrap();
    }
    assert_refused(metadata(json!({"tokenizer.ggml.precompiled_charsmap": [1, 2]})), &["precompiled_charsmap"]);
}

#[test]
fn a_token_that_is_to_be_added_must_be_named() {
    for role in ["bos", "eos"] {
        let id = format!("tokenizer.ggml.{role}_token_id");
        assert_refused(metadata(json!({format!("tokenizer.ggml.add_{role}_token"): true, &id: 99})), &[&id]);
    }
}

#[test]
fn sampling_keys_are_honoured_or_refused() {
    let with = |key: &str, value: Value| {
        let usual = json!({"general.sampling.temp": 0.5, "general.sampling.top_p": 0.5});
        let keys = json!({"general.sampling.penalty_repeat": 1.5, format!("general.sampling.{key}"): value});
        File::new("llama").with(usual).with(keys).open()?.model_metadata()
    };
    for (key, value) in [
        ("mirostat", json!(2)),
        ("xtc_probability", json!(0.5)),
        ("penalty_last_n", json!(64)),
        ("sequence", json!("top_p;temperature;penalties")),
        ("sequence", json!("penalties;temperature")),
        ("novelty", json!(3)),
    ] {
        assert_refused(with(key, value), &[&format!("general.sampling.{key} is")]);
    }
    for (key, value) in [
        ("mirostat", json!(0)),
        ("mirostat_tau", json!(5)),
        ("xtc_probability", json!(0.0)),
        ("xtc_threshold", json!(0.1)),
        ("penalty_last_n", json!(-1)),
        ("sequence", json!("penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature")),
        ("sequence", json!("penalties;temp;top-p")),
    ] {
        assert_eq!(with(key, value).unwrap().repetition_penalty, Some(1.5), "{key}");
    }
    assert_eq!(with("penalty_last_n", json!(0)).unwrap().repetition_penalty, None);
    let metadata = metadata(json!({"tokenizer.ggml.suppress_tokens": [2, 0, 99]})).unwrap();
    assert_eq!(Vec::from_iter(metadata.suppressed_ids()), [0, 2]);
}

#[test]
fn tokenizers_that_cannot_be_rebuilt() {
    for (key, value, why) in [
        ("pre", json!("viking"), "is \"viking\""),
        ("pre", json!(null), "is missing"),
        ("model", json!("t5"), "is \"t5\""),
        ("tokens", json!([1, 2, 3]), "a list of its type"),
        ("token_type", json!([1]), "1 entries for 3 tokens"),
        ("merges", json!(["a b", "b a"]), "entry 1"),
        ("merges", json!(null), "is missing"),
    ] {
        let key = format!("tokenizer.ggml.{key}");
        assert_refused(metadata(json!({&key: value})), &[&key, why]);
    }
}
