//! Flash-Next's settings, its n-gram table and its ranges of layers.

use proptest::prelude::*;
use serde_json::{Value, json};
use spillway_ir::Op;

use crate::folder::{Folder, Tensor, assert_refused, counting, mutate, mutations, seeded};
use crate::load;

const TABLE: &str = "layers.0.ple.ple_embedding";

fn integers(leaf: &str, values: &[i64]) -> Tensor {
    (
        format!("{TABLE}.{leaf}"),
        "I64",
        vec![values.len()],
        values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    )
}

/// One FP8 value, which differs from shard to shard.
fn shard(index: u8) -> Tensor {
    (
        format!("{TABLE}.ngram_embedding.shard_{index}.weight"),
        "F8_E4M3",
        vec![1, 1],
        vec![0x38 + 8 * index % 64 + index / 8],
    )
}

/// Two sparse layers over two streams of two, with a table in twelve shards, after a change to their tensors.
fn flash_next(change: impl FnOnce(&mut Vec<Tensor>)) -> (Value, Folder) {
    let config = json!({
        "model_type": "qwen4_exp_text", "hidden_size": 2, "vocab_size": 5, "num_hidden_layers": 2,
        "max_position_embeddings": 64, "layer_types": ["full_attention", "indexed_attention"],
        "num_attention_heads": 1, "head_dim": 2, "num_experts": 1, "num_experts_per_tok": 1,
        "moe_intermediate_size": 1, "shared_expert_intermediate_size": 1, "hc_count": 2, "hc_lowrank": 1,
        "indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 2, "indexer_budget": 6,
        "indexer_compress_ratio": 2, "ple_layer_ids": [1], "ngram_size": 3, "heads_per_ngram": 1,
        "ple_embed_dim": 2, "ple_conv_kernel_size": 2, "split_ngram_parts": 12, "eos_token_id": [3, 1],
    });
    let mix: &[(&str, &[usize])] = &[
        ("hc_norm", &[4]),
        ("input_mix_weight_down", &[1, 4]),
        ("input_mix_weight_up", &[4, 1]),
        ("block_inject_weight", &[2, 4]),
    ];
    let attention: &[(&str, &[usize])] = &[
        ("q_proj", &[4, 2]),
        ("k_proj", &[2, 2]),
        ("v_proj", &[2, 2]),
        ("o_proj", &[2, 2]),
        ("q_norm", &[2]),
        ("k_norm", &[2]),
        ("indexer.index_qk_proj", &[4, 2]),
        ("indexer.q_layernorm", &[2]),
        ("indexer.k_layernorm", &[2]),
    ];
    let mlp: &[(&str, &[usize])] = &[("gate_proj", &[1, 2]), ("up_proj", &[1, 2]), ("down_proj", &[2, 1])];
    let ngram: &[(&str, &[usize])] = &[
        ("key_proj", &[4, 2]),
        ("value_proj", &[2, 2]),
        ("norm_key", &[4]),
        ("norm_query", &[4]),
        ("norm_conv", &[4]),
        ("conv1d", &[4, 1, 2]),
    ];
    let mut tensors = Vec::from_iter((0..12).map(shard));
    let mut add = |module: &str, leaves: &[(&str, &[usize])]| {
        tensors.extend(leaves.iter().map(|(leaf, shape)| counting(&format!("{module}.{leaf}.weight"), shape)));
    };
    add("model", &[("embed_tokens", &[5, 2]), ("lm_head", &[5, 2])]);
    add("hyper_connection_mixer", &mix[..3]);
    add("layers.0.ple", ngram);
    for layer in 0..2 {
        let routers: &[(&str, &[usize])] = &[("gate", &[1, 2]), ("shared_expert_gate", &[1, 2])];
        let modules =
            ["attn_hyper_connection", "mlp_hyper_connection", "self_attn", "mlp", "mlp.experts.0", "mlp.shared_expert"];
        for (module, leaves) in modules.into_iter().zip([mix, mix, attention, routers, mlp, mlp]) {
            add(&format!("layers.{layer}.{module}"), leaves);
        }
    }
    tensors.extend([
        (format!("{TABLE}.ngram_embedding.weight_scale"), "F32", vec![], 0.5f32.to_le_bytes().into()),
        integers("layer_multipliers", &[1 << 44 | 1, 3, 5]),
        integers("ngram_heads_offsets", &[0, 5]),
        integers("ngram_heads_vocab_sizes", &[5, 7]),
    ]);
    change(&mut tensors);
    (config, Folder::new(&tensors))
}

#[test]
fn a_tables_shards_join_in_the_order_of_their_numbers() {
    let program = load(flash_next(|_| ()), json!({})).unwrap().program(0..1, 5).unwrap();
    let Op::Ngram(op) = &program.ops[2] else { panic!("the lookup is out of place") };
    assert_eq!((op.multipliers[0], op.boundary, &op.heads[..]), (1 << 44 | 1, 3, &[0..5, 5..12][..]));
    let mut values = [0.0; 12];
    values.chunks_mut(1).enumerate().for_each(|(row, out)| op.table.read_row(row, out).unwrap());
    assert_eq!(values, [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 0.5625, 1.125, 2.25, 4.5]);
}

#[test]
fn a_range_of_layers_passes_on_only_its_streams() {
    let program = load(flash_next(|_| ()), json!({})).unwrap().program(1..2, 5).unwrap();
    let ops = Vec::from_iter(program.ops.iter().map(|op| op.key().op)).join(" ");
    assert_eq!(ops, "mix linear sparse-attention linear join mix experts join mix sample");
    assert!(matches!(&program.ops[3], Op::Linear(op) if op.add.is_none()), "it adds to what no op has cleared");
}

#[test]
fn a_table_that_is_incomplete_or_at_odds_is_refused_by_name() {
    let with = |changed: Tensor| {
        let replace = |tensors: &mut Vec<Tensor>| {
            tensors.retain(|tensor| tensor.0 != changed.0);
            tensors.push(changed);
        };
        load(flash_next(replace), json!({}))
    };
    assert_refused(load(flash_next(|tensors| _ = tensors.remove(10)), json!({})), &["shard_10.weight is missing"]);
    assert_refused(with(counting(&shard(3).0, &[1, 1])), &["weight_scale", "shard_3.weight F8_E4M3"]);
    assert_refused(with(integers("ngram_heads_vocab_sizes", &[5, 8])), &["vocab_sizes", "head 1", "has 12"]);
    assert_refused(with(integers("ngram_heads_vocab_sizes", &[0, 7])), &["vocab_sizes", "head 0"]);
    assert_refused(with(integers("layer_multipliers", &[1, -3, 5])), &["layer_multipliers holds -3"]);
    assert_refused(with(counting(&format!("{TABLE}.layer_multipliers"), &[3])), &["layer_multipliers", "I64"]);
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let cases = json!([
        ["hc_count", 1, "at least 2"],
        ["indexer_kv_heads", 2, "only 1"],
        ["indexer_n_heads", null, "missing"],
        ["indexer_budget", 7, "multiple of indexer_compress_ratio"],
        ["indexer_compress_ratio", 3, "divide a page"],
        ["indexer_head_dim", 1, "2 rotated"],
        ["ple_layer_ids", [0], "from 1 to 2"],
        ["ngram_size", 1, "at least 2"],
        ["ple_embed_dim", 3, "multiple of"],
        ["eos_token_id", 5, "vocabulary"],
        ["output_gate_type", "gelu", "sigmoid"],
    ]);
    for case in cases.as_array().unwrap() {
        let (key, reason) = (case[0].as_str().unwrap(), case[2].as_str().unwrap());
        assert_refused(load(flash_next(|_| ()), json!({key: case[1]})), &["config.json", key, reason]);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_changed_config_is_refused_or_gives_a_sound_program(changes in mutations()) {
        let (config, folder) = flash_next(|_| ());
        if let Ok(model) = load((mutate(config, changes), folder), json!({})) {
            model.program(0..model.layers(), 5)?;
        }
    }
}
