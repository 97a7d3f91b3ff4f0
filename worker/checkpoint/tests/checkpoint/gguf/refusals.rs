//! What is wrong with a file is said before any weight is read.

use std::fs;

use serde_json::json;

use super::file::{File, open, write_shards};
use crate::folder::{Folder, assert_refused};

#[test]
fn broken_headers() {
    let patched = |at: usize, patch: &[u8]| {
        let mut bytes = File::new("llama").bytes();
        bytes[at..][..patch.len()].copy_from_slice(patch);
        open(&bytes)
    };
    let huge = (1u64 << 40).to_le_bytes();
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1\n"), &["模型 1.gguf", "Git LFS pointer"]);
    assert_refused(patched(0, b"<!DO"), &["not a GGUF file", "<!DO"]);
    assert_refused(patched(4, &[1]), &["version 1", "2 and 3"]);
    assert_refused(patched(4, &[4]), &["version 4"]);
    assert_refused(patched(4, &[0, 0, 0, 3]), &["big-endian"]);
    assert_refused(patched(8, &huge), &["1099511627776 tensors"]);
    assert_refused(patched(16, &huge), &["1099511627776 metadata keys"]);
    assert_refused(patched(24, &huge), &["metadata key 1 of", "1099511627776 bytes"]);
    assert!(patched(4, &[2]).is_ok());

    let end_of = |text: &str| {
        File::new("llama").bytes().windows(text.len()).position(|found| found == text.as_bytes()).unwrap() + text.len()
    };
    assert_refused(patched(end_of("ggml.tokens") + 8, &huge), &["tokenizer.ggml.tokens", "1099511627776 values"]);
    assert_refused(patched(end_of("ggml.pre"), &[13]), &["tokenizer.ggml.pre", "unknown type 13"]);
    assert_refused(patched(end_of("ggml.merges") - 6, b"tokens"), &["tokenizer.ggml.tokens occurs twice"]);
    assert_refused(File::new("llama").with(json!({"deep": [[[[[1]]]]]})).open(), &["deep nests"]);
    for alignment in [0u64, 24, 1 << 40] {
        let file = File::new("llama").with(json!({"general.alignment": alignment}));
        assert_refused(file.open(), &[&format!("general.alignment is {alignment}")]);
    }
}

#[test]
fn broken_tensors() {
    let with = |type_id, shape: &[u64], bytes| File::new("llama").tensor("x", type_id, shape, vec![0; bytes]);
    assert_refused(with(41, &[128], 18).open(), &["tensor x", "Q1_0 (41)"]);
    assert_refused(with(4, &[32], 17).open(), &["tensor x", "Ollama"]);
    assert_refused(with(137, &[64], 18).open(), &["tensor x", "unknown type 137"]);
    assert_refused(with(0, &[1; 5], 4).open(), &["tensor x", "5 dimensions"]);
    assert_refused(with(0, &[0, 2], 0).open(), &["tensor x", "impossible shape [0, 2]"]);
    assert_refused(with(0, &[1 << 30; 3], 0).open(), &["tensor x", "impossible shape"]);
    assert_refused(with(12, &[2, 128], 144).open(), &["tensor x", "rows of 128", "q4_k packs 256"]);
    assert_refused(with(0, &[1000], 4).open(), &["truncated", "tensor x"]);
    assert_refused(with(0, &[16], 32).floats("y", &[1.0; 8]).open(), &["tensor x takes 64", "overlaps tensor y"]);
    assert_refused(with(0, &[2], 8).floats("x", &[1.0]).open(), &["tensor x occurs twice"]);
    for (offset, why) in [(8, "not aligned to 32"), (0, "overlaps"), (1 << 63, "impossible offset")] {
        let mut file = with(0, &[2], 8);
        file.tensors[2].offset = Some(offset);
        assert_refused(file.open(), &["tensor x", why]);
    }
    // TQ4_1S, which takes 20 bytes for 32 values, as the last tensor and before another.
    for file in [with(46, &[8, 32], 160), with(46, &[8, 32], 160).floats("y", &[1.0])] {
        assert_refused(file.open(), &["tensor x takes 128 bytes", "has 160", "TQ4_1S"]);
    }
}

#[test]
fn other_kinds_of_model() {
    assert_refused(File::new("gemma3").open(), &["general.architecture is \"gemma3\"", "qwen35moe"]);
    assert_refused(File::new("clip").open(), &["only accompanies"]);
    assert_refused(File::new("llama").with(json!({"general.type": "adapter"})).open(), &["only accompanies"]);
    assert_refused(File::new("qwen3").with(json!({"prism.hadamard.version": 1})).open(), &["prism.hadamard"]);
    let mut draft = File::new("qwen3").settings(json!({"block_count": 2, "nextn_predict_layers": 1}));
    draft.tensors[1].name = "blk.1.attn_norm.weight".into();
    assert_refused(draft.open(), &["only a draft head"]);
    assert_refused(
        File::new("llama").floats("blk.1.attn_norm.weight", &[1.0]).open(),
        &["block_count is 1", "2 blocks"],
    );

    let odd = json!({
        "block_count": 9, "embedding_length": null, "attention.head_count": [2], "attention.value_length": 8,
        "attention.causal": false, "attention.sliding_window": 8, "rope.dimension_count": 2, "rope.freq_base": "NaN",
        "rope.scaling.type": "longrope", "logit_scale": 2.0, "expert_gating_func": 2, "expert_count": 8,
        "attention.temperature_scale": 0.1, "swiglu_clamp_exp": [0, 7], "hidden_activation": "gelu", "novelty": 1,
    });
    for (key, value) in odd.as_object().unwrap() {
        assert_refused(File::new("qwen3").settings(json!({key: value})).open(), &[&format!("qwen3.{key} is")]);
    }
    let neutral = json!({
        "attention.causal": true, "expert_count": 0, "swiglu_clamp_exp": [0, 0], "hidden_activation": "silu",
        "rope.scaling.yarn_beta_fast": 32, "vision.block_count": 27, "expert_group_used_count": 1,
    });
    File::new("qwen3").settings(neutral).open().unwrap();
}

#[test]
fn a_window_that_the_converter_dropped_is_known_by_the_shape_or_refused() {
    let read = |[hidden, ffn, theta]: [u64; 3], keys| {
        let settings = json!({
            "embedding_length": hidden, "feed_forward_length": ffn, "rope.freq_base": theta,
            "attention.head_count": 32, "attention.head_count_kv": 8, "context_length": 131072,
        });
        File::new("llama").settings(settings).with(keys).open().map(|checkpoint| {
            ["sliding_window", "max_position_embeddings"].map(|key| checkpoint.config().get::<u32>(key).unwrap())
        })
    };
    let (mistral, whole) = ([4096, 14336, 10_000], [None, Some(131_072)]);
    assert_eq!(read(mistral, json!({"general.name": "zephyr"})).unwrap(), [Some(4096), Some(131_072)]);
    assert_eq!(read(mistral, json!({"llama.attention.sliding_window": 0})).unwrap(), whole);
    assert_eq!(read([4096, 14336, 1_000_000], json!({"general.name": "Mistral-7B-v0.3"})).unwrap(), whole);
    assert_eq!(read([4096, 12288, 100_000_000], json!({})).unwrap(), [None, Some(32768)]);

    let small = [1024, 4096, 10_000];
    assert_eq!(read(small, json!({"general.name": "TinyLlama"})).unwrap(), whole);
    let derived = json!({"general.base_model.0.name": "TinyMistral 248M"});
    assert_refused(read(small, derived), &["llama.attention.sliding_window is missing", "spillway convert"]);
    // What `spillway convert` writes of a model without a window.
    assert_eq!(read(small, json!({"general.name": "TinyMistral", "general.type": "model"})).unwrap(), whole);
}

#[test]
fn tensors_that_are_missing_misshapen_or_left_over() {
    let file = File::new("qwen3").settings(json!({"block_count": 2, "nextn_predict_layers": 1}));
    let file = file.floats("blk.1.nextn.enorm.weight", &[1.0]).floats("token_embd.input_scale", &[2.0]);
    let checkpoint = file.open().unwrap();
    assert_refused(checkpoint.matrix("layers.0.self_attn.q_proj.weight", 8, 2), &["blk.0.attn_q.weight is missing"]);
    assert_refused(checkpoint.matrix("embed_tokens.weight", 2, 3), &["token_embd.weight has shape [3, 2]", "[2, 3]"]);
    assert_refused(checkpoint.expect_all_used(), &["blk.0.attn_norm.weight has no place"]);
    checkpoint.vector("layers.0.input_layernorm.weight", &[2]).unwrap();
    checkpoint.expect_all_used().unwrap();
}

#[test]
fn shards_that_do_not_belong_together() {
    let attempt = |spoil: &dyn Fn(&mut Vec<File>)| {
        let (folder, mut shards) = (Folder::new(&[]), File::new("llama").shards());
        spoil(&mut shards);
        spillway_models::open(&write_shards(&folder, &shards)[0])
    };
    assert_refused(attempt(&|shards| shards.swap(1, 2)), &["00002-of-00003.gguf", "split.no is 2", "must be 1"]);
    assert_refused(attempt(&|shards| shards[2].metadata["split.count"] = 4.into()), &["00003-of", "split.count is 4"]);
    assert_refused(attempt(&|shards| shards[2].tensors.clear()), &["split.tensors.count is 2", "have 1 tensors"]);
    assert_refused(attempt(&|shards| shards[2].tensors = shards[1].tensors.clone()), &["occurs twice", "00002-of"]);
    assert_refused(attempt(&|shards| shards[2].tensors[0].data.clear()), &["00003-of-00003.gguf", "truncated"]);
    assert_refused(File::new("llama").shards()[0].open(), &["split.count is 3", "-00001-of-00003.gguf"]);

    let folder = Folder::new(&[]);
    fs::remove_file(&write_shards(&folder, &File::new("llama").shards())[1]).unwrap();
    assert_refused(spillway_models::open(folder.path()), &["模型 1-00002-of-00003.gguf", "shard 2 of 3 is missing"]);
    folder.write("other.gguf", "");
    assert_refused(
        spillway_models::open(folder.path()),
        &["2 GGUF models", "other.gguf", "模型 1-00001-of-00003.gguf"],
    );
}
