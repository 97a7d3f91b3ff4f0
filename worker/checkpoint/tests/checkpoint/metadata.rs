use serde_json::{Value, json};
use spillway_checkpoint::{ModelMetadata, Result};

use crate::folder::{Folder, assert_refused, counting};

pub fn tokenizer() -> Value {
    json!({"added_tokens": [{"id": 9, "content": "<end>"}], "model": {"vocab": {"a": 0, "b": 1, "</s>": 2}}})
}

/// Writes strings as they are and other values as JSON.
pub fn metadata(files: &[(&str, Value)]) -> Result<ModelMetadata> {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    for (name, content) in [("tokenizer.json", tokenizer())].iter().chain(files) {
        folder.write(name, content.as_str().map_or_else(|| content.to_string(), String::from));
    }
    spillway_models::open(folder.path())?.model_metadata()
}

#[test]
fn a_tokenizer_alone_is_enough() {
    let metadata = metadata(&[("tokenizer.json", format!("\u{feff}{}", tokenizer()).into())]).unwrap();
    assert_eq!(metadata.tokenizer, tokenizer().to_string().as_bytes());
    assert_eq!(
        (metadata.vocabulary, metadata.chat_template, metadata.stop_ids, metadata.temperature),
        (10, None, vec![], None)
    );
}

#[test]
fn unigram_ids_are_positions() {
    let tokenizer = json!({"model": {"vocab": [["a", -1.0], ["</s>", 0.0], ["b", -2.0]]}});
    let metadata =
        metadata(&[("tokenizer.json", tokenizer), ("tokenizer_config.json", json!({"eos_token": "</s>"}))]).unwrap();
    assert_eq!((metadata.vocabulary, metadata.stop_ids), (3, vec![1]));
}

#[test]
fn stop_ids_come_from_every_file() {
    let metadata = metadata(&[
        ("config.json", json!({"eos_token_id": 4, "text_config": {"eos_token_id": [3, -1]}})),
        ("generation_config.json", json!({"eos_token_id": [5, 4, 1000]})),
        ("tokenizer_config.json", json!({"eos_token": {"content": "<end>", "lstrip": false}})),
    ]);
    assert_eq!(metadata.unwrap().stop_ids, [3, 4, 5, 9]);
}

#[test]
fn the_special_tokens_map_overrides_only_older_configs() {
    let map = ("special_tokens_map.json", json!({"eos_token": {"content": "<end>"}, "bos_token": "a"}));
    for (decoder, eos) in [(json!(null), "<end>"), (json!({}), "</s>")] {
        let config =
            json!({"eos_token": "</s>", "pad_token": null, "add_bos_token": true, "added_tokens_decoder": decoder});
        let tokens = metadata(&[map.clone(), ("tokenizer_config.json", config)]).unwrap().special_tokens;
        assert_eq!(json!(tokens), json!({"bos_token": "a", "eos_token": eos}));
    }
}

#[test]
fn templates_are_found_in_order() {
    let named = json!([{"name": "rag", "template": "documents"}, {"name": "default", "template": "listed"}]);
    let sources = [
        (("chat_template.json", json!({"chat_template": "processor"})), "processor"),
        (("tokenizer_config.json", json!({"chat_template": named})), "listed"),
        (("tokenizer_config.json", json!({"chat_template": "plain"})), "plain"),
        (("chat_template.jinja", json!("\u{feff}one\r\ntwo\r\n")), "one\ntwo\n"),
    ];
    let mut files = Vec::new();
    for (file, expected) in sources {
        files.push(file);
        assert_eq!(metadata(&files).unwrap().chat_template.unwrap(), expected);
    }
    assert_eq!(metadata(&[("chat_template.jinja", json!("\n"))]).unwrap().chat_template, None);
}

#[test]
fn sampling_defaults() {
    let defaults = |settings| {
        metadata(&[("generation_config.json", settings)])
            .map(|metadata| (metadata.temperature, metadata.top_k, metadata.top_p))
    };
    let read = defaults(json!({"temperature": 0.6, "top_k": 20, "top_p": 0.95}));
    assert_eq!(read.unwrap(), (Some(0.6), Some(20), Some(0.95)));
    let read = defaults(json!({"do_sample": false, "temperature": 1, "top_k": -1}));
    assert_eq!(read.unwrap(), (Some(0.0), Some(0), None));
    assert_refused(defaults(json!({"top_p": 95})), &["generation_config.json", "top_p is 95"]);
    assert_refused(defaults(json!({"temperature": "hot"})), &["temperature is \"hot\""]);

    let settings = json!({"min_p": 0.1, "repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -1});
    let read = metadata(&[("generation_config.json", settings)]).unwrap();
    let penalties = [read.min_p, read.repetition_penalty, read.presence_penalty, read.frequency_penalty];
    assert_eq!(penalties, [0.1, 1.05, 1.5, -1.0].map(Some));
    assert_refused(defaults(json!({"presence_penalty": 3})), &["presence_penalty is 3"]);
}

#[test]
fn a_tokenizer_is_required() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    assert_refused(spillway_models::open(folder.path()).unwrap().model_metadata(), &["tokenizer.json", "missing"]);
    assert_refused(metadata(&[("tokenizer.json", json!({"model": {"vocab": {}}}))]), &["tokenizer.json", "empty"]);
}

#[test]
fn only_a_tekken_vocabulary_has_its_split_pattern_replaced() {
    let is_changed = |model_type: &str, first_mark: u32, largest: u32| {
        let marks = json!([{"id": first_mark, "content": "[INST]"}, {"id": first_mark + 1, "content": "[/INST]"}]);
        let split = json!({"type": "Split", "pattern": {"Regex": r"\p{L}+|\p{N}"}});
        let tokenizer = json!({
            "added_tokens": marks,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]},
            "model": {"vocab": {"a": largest}},
        });
        let files = [("tokenizer.json", tokenizer.clone()), ("config.json", json!({"model_type": model_type}))];
        metadata(&files).unwrap().tokenizer != tokenizer.to_string().as_bytes()
    };
    assert!(is_changed("mistral", 3, 131_071) && is_changed("llama", 3, 131_071));
    assert!(!is_changed("qwen3_moe", 151_669, 151_642) && !is_changed("mistral", 151_669, 151_642));
    assert!(!is_changed("mistral", 3, 32_767));
}
