use proptest::prelude::*;
use serde_json::json;
use spillway_ir::Op;

use crate::folder::{assert_refused, mutate, mutations, seeded};
use crate::{hybrid, llama, load};

#[test]
fn unimplemented_or_impossible_settings_are_refused_by_name() {
    let for_both = json!([
        ["model_type", "gpt2", "\"gpt2\": the supported architectures are llama, granitemoe"],
        ["model_type", null, "missing"],
        ["hidden_act", "gelu", "\"gelu\""],
        ["is_causal", false, "false"],
        ["use_sliding_window", true, "true"],
        ["sliding_window", 16, "16"],
        ["rope_scaling", {"type": "dynamic", "factor": 2}, "type is \"dynamic\""],
        ["rope_scaling", {"rope_type": "linear"}, "factor is missing"],
        ["rope_scaling", {"rope_type": "yarn", "beta_fast": -1}, "beta_fast is -1"],
        ["rope_scaling", {"rope_theta": 0.5}, "rope_theta is 0.5"],
        ["rope_parameters", {"full_attention": {"rope_theta": 5}}, "by layer type"],
        ["per_layer_config", {"0": {"rms_norm_eps": 1}}, "differ by layer"],
        ["final_logit_softcapping", 30.0, "30.0"],
        ["no_rope_layers", [1, 0], "[1,0]"],
        ["embedding_multiplier", 12, "12"],
        ["swiglu_limit", 7, "7"],
        ["rope_scaling", {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta is 0.1"],
        ["layer_types", [], "lists 0 layers"],
        ["num_key_value_heads", 3, "num_attention_heads is 1"],
        ["head_dim", 3, "pairs"],
        ["hidden_size", 1u64 << 40, "1099511627776"],
        ["vocab_size", "5", "whole number"],
        ["num_hidden_layers", 0, "whole number"],
        ["rms_norm_eps", -1, "positive"],
    ]);
    let for_llama = json!([
        ["partial_rotary_factor", 0.5, "whole heads"],
        ["rope_interleaved", true, "true"],
        ["layer_types", ["sliding_attention"], "\"sliding_attention\" layers"],
    ]);
    let for_hybrid = json!([
        ["mlp_bias", true, "true"],
        ["attn_output_gate", false, "false"],
        ["output_gate_type", "sigmoid", "\"sigmoid\""],
        ["norm_topk_prob", false, "false"],
        ["scoring_func", "sigmoid", "\"sigmoid\""],
        ["routed_scaling_factor", 2.5, "2.5"],
        ["num_experts_per_tok", 3, "only 2 experts"],
        ["linear_num_key_heads", 4, "linear_num_value_heads is 2"],
    ]);
    for (model, cases) in [(llama as fn() -> _, [&for_both, &for_llama]), (hybrid, [&for_both, &for_hybrid])] {
        for case in cases.into_iter().flat_map(|cases| cases.as_array().unwrap()) {
            let (key, reason) = (case[0].as_str().unwrap(), case[2].as_str().unwrap());
            assert_refused(load(model(), json!({key: case[1]})), &["config.json", key, reason]);
        }
    }
}

#[test]
fn each_family_refuses_what_it_lacks_by_name() {
    let gemma = json!({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0});
    let nemotron = json!({"model_type": "nemotron_h", "hybrid_override_pattern": "E"});
    let [minimax, muse] = ["minimax_m2", "muse_glimmer_text"].map(|name| json!({"model_type": name}));
    let cases = json!([
        [gemma, "hidden_size_per_layer_input", 256, "only 0"],
        [gemma, "num_kv_shared_layers", 1, "only 0"],
        [gemma, "use_bidirectional_attention", "all", "\"vision\""],
        [gemma, "hidden_activation", "silu", "gelu_pytorch_tanh"],
        [gemma, "layer_types", ["sliding_attention"], "last layer"],
        [gemma, "per_layer_config", {"0": {"intermediate_size": 4}}, "only head_dim"],
        [gemma, "rope_parameters", {"rope_theta": 5}, "section full_attention"],
        [minimax, "qk_norm_type", "per_head", "per_layer"],
        [minimax, "attn_type_list", [0], "[0]"],
        [minimax, "shared_intermediate_size", 64, "64"],
        [muse, "layer_rope_theta", [1e4], "0 in the others"],
        [muse, "attention_bias", true, "true"],
        [nemotron, "hybrid_override_pattern", "MX", "\"X\" layers"],
        [nemotron, "layers_block_type", [], "must give the layers"],
        [nemotron, "time_step_limit", [0.0, 0.1], "0 to Infinity"],
        [nemotron, "mlp_hidden_act", "silu", "relu2"],
        [nemotron, "use_conv_bias", false, "false"],
        [nemotron, "mamba_n_groups", 3, "multiple"],
    ]);
    for case in cases.as_array().unwrap() {
        let (mut changes, key) = (case[0].clone(), case[1].as_str().unwrap());
        (changes[key], changes["num_key_value_heads"]) = (case[2].clone(), json!(1));
        assert_refused(load(llama(), changes), &["config.json", key, case[3].as_str().unwrap()]);
    }
}

#[test]
fn settings_that_change_nothing_are_accepted() {
    for changes in [
        json!({"use_sliding_window": false, "sliding_window": 16}),
        json!({"sliding_window": 64}),
        json!({"routed_scaling_factor": 1.0, "logits_scaling": 1, "alibi": false, "clip_qkv": null, "novelty": 1}),
        json!({"output_gate_type": "swish", "rope_scaling": {}, "quantization_config": null}),
    ] {
        assert_eq!(load(hybrid(), changes).unwrap().layers(), 4);
    }
}

#[test]
fn dual_chunk_attention_limits_the_context_to_its_first_chunk() {
    let chunks = json!({"dual_chunk_attention_config": {"chunk_size": 8192, "local_size": 1024}});
    assert_eq!(load(llama(), chunks).unwrap().max_context(), 8192);
}

#[test]
fn mistrals_window_has_a_default_that_null_switches_off() {
    let load = |mut changes: serde_json::Value| {
        (changes["model_type"], changes["num_key_value_heads"]) = (json!("mistral"), json!(1));
        load(llama(), changes)
    };
    let cases = [
        (json!({}), Some(4096)),
        (json!({"sliding_window": null}), None),
        (json!({"sliding_window": 40960}), None),
        (json!({"layer_types": ["full_attention"]}), None),
    ];
    for (changes, window) in cases {
        let program = load(changes).unwrap().program(0..1, 5).unwrap();
        assert!(matches!(&program.ops[3], Op::Attention(op) if op.window == window));
    }
    assert_refused(load(json!({"sliding_window": 0})), &["sliding_window is 0"]);
    let contradictory = json!({"sliding_window": null, "layer_types": ["sliding_attention"]});
    assert_refused(load(contradictory), &["layer_types", "sliding_window is null"]);
}

#[test]
fn a_config_that_outgrows_the_weights_names_the_tensor() {
    assert_refused(load(llama(), json!({"tie_word_embeddings": false})), &["lm_head.weight is missing"]);
    assert_refused(load(llama(), json!({"attention_bias": true})), &["layers.0.self_attn.q_proj.bias is missing"]);
    assert_refused(load(hybrid(), json!({"num_hidden_layers": 1 << 24})), &["layers.4.input_layernorm.weight"]);
    assert_refused(load(hybrid(), json!({"num_experts": 1 << 24})), &["mlp.gate.weight", "[2, 8]", "[16777216, 8]"]);
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_changed_config_is_refused_or_gives_a_sound_program(is_hybrid: bool, changes in mutations()) {
        let (config, folder) = if is_hybrid { hybrid() } else { llama() };
        if let Ok(model) = load((mutate(config, changes), folder), json!({})) {
            for op in model.program(0..model.layers(), 5)?.ops {
                if let Op::Attention(op) = op {
                    prop_assert!(op.rope.frequencies.iter().all(|frequency| frequency.is_finite()));
                }
            }
        }
    }
}
