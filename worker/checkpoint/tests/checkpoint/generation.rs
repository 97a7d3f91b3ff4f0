//! Each generation setting is honoured, refused by name, or cannot matter.

use serde_json::{Value, json};
use spillway_checkpoint::{ModelMetadata, Result};

use crate::folder::assert_refused;
use crate::metadata::metadata;

fn read(settings: Value) -> Result<ModelMetadata> {
    metadata(&[("generation_config.json", settings)])
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let settings = json!({
        "no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.2,
        "num_beams": 4, "num_return_sequences": 2, "penalty_alpha": 0.6, "dola_layers": "high", "guidance_scale": 1.5,
        "force_words_ids": [[1]], "min_length": 9, "min_new_tokens": 1, "max_time": 2.5, "token_healing": true,
        "forced_bos_token_id": 0, "forced_eos_token_id": [0], "begin_suppress_tokens": [0], "top_h": 0.4,
        "exponential_decay_length_penalty": [5, 1.1], "typical_p": 0.9, "epsilon_cutoff": 3e-4, "eta_cutoff": 3e-4,
        "watermarking_config": {"bias": 2.0}, "bad_words_ids": [[1, 2]], "sequence_bias": [[[1, 2], -1.0]],
        "stop_strings": [""], "suppress_tokens": ["a"],
    });
    for (key, value) in settings.as_object().unwrap() {
        assert_refused(read(json!({key: value})), &["generation_config.json", &format!("{key} is")]);
    }
    let both = json!({"sequence_bias": [[[1], 2.0]], "repetition_penalty": 1.1});
    assert_refused(read(both), &["sequence_bias", "repetition_penalty"]);
}

#[test]
fn neutral_values_and_settings_that_cannot_matter_are_accepted() {
    let settings = json!({
        "no_repeat_ngram_size": 0, "num_beams": 1, "typical_p": 1.0, "min_length": 0, "token_healing": false,
        "bad_words_ids": null, "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [[[1, 2], 0.0]],
        "length_penalty": 2.0, "early_stopping": true, "use_cache": false, "cache_implementation": "hybrid",
        "max_length": 20, "renormalize_logits": true, "prompt_lookup_num_tokens": 5, "chat_format": "chatml",
    });
    assert_eq!(read(settings).unwrap(), metadata(&[]).unwrap());
    assert_eq!(read(json!({"do_sample": false, "typical_p": 0.5})).unwrap().temperature, Some(0.0));
}

#[test]
fn bans_and_biases_become_one_map_and_are_written_back() {
    let settings = json!({
        "eos_token_id": 2, "bad_words_ids": [[2], [3]], "suppress_tokens": [4, 1000], "stop_strings": "END",
        "sequence_bias": [[[5], -1.5], [[4], 3.0], [[6], -1e30]], "max_new_tokens": 2048, "min_p": 0.5,
    });
    let found = read(settings).unwrap();
    let wanted = json!({
        "do_sample": true, "min_p": 0.5, "suppress_tokens": [3, 4, 6], "sequence_bias": [[[5], -1.5]],
        "stop_strings": ["END"], "max_new_tokens": 2048,
    });
    assert_eq!(json!(found.generation_config()), wanted);
    assert_eq!(read(wanted).unwrap().logit_bias, found.logit_bias);
}

#[test]
fn config_json_counts_only_without_a_file_of_their_own() {
    let config = ("config.json", json!({"top_k": 5, "text_config": {"top_k": 7, "suppress_tokens": [1]}}));
    let found = metadata(std::slice::from_ref(&config)).unwrap();
    assert_eq!(json!(found.generation_config()), json!({"do_sample": true, "top_k": 5, "suppress_tokens": [1]}));
    assert!(metadata(&[config, ("generation_config.json", json!({}))]).unwrap().generation_config().is_empty());
    assert_refused(metadata(&[("config.json", json!({"num_beams": 2}))]), &["config.json", "num_beams is 2"]);
}

#[test]
fn a_stop_string_in_a_special_token_makes_it_a_stop_token() {
    let added = json!([{"id": 1, "content": "<end>", "special": true}]);
    let tokenizer = ("tokenizer.json", json!({"added_tokens": added, "model": {"vocab": {"a": 0}}}));
    let with = |stop: &str| metadata(&[tokenizer.clone(), ("generation_config.json", json!({"stop_strings": [stop]}))]);
    assert_eq!(with("<end>").unwrap().stop_ids, [1]);
    assert_refused(with("<end>\n"), &["stop_strings", "special token <end>"]);
}
