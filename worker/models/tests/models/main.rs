//! The structure of programs, and what is refused. The end-to-end tests hold the arithmetic against transformers.

mod flash_next;
#[path = "../../../checkpoint/tests/checkpoint/folder.rs"]
mod folder;
mod programs;
mod settings;

use serde_json::{Value, json};
use spillway_checkpoint::Result;
use spillway_models::Model;

use crate::folder::{Folder, counting};

/// One layer with heads as wide as those of real models.
fn llama() -> (Value, Folder) {
    let config = json!({
        "model_type": "llama", "hidden_size": 2, "vocab_size": 5, "num_hidden_layers": 1, "intermediate_size": 3,
        "num_attention_heads": 1, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": true,
    });
    let layer: &[(&str, &[usize])] = &[
        ("input_layernorm", &[2]),
        ("self_attn.q_proj", &[128, 2]),
        ("self_attn.k_proj", &[128, 2]),
        ("self_attn.v_proj", &[128, 2]),
        ("self_attn.o_proj", &[2, 128]),
        ("post_attention_layernorm", &[2]),
        ("mlp.gate_proj", &[3, 2]),
        ("mlp.up_proj", &[3, 2]),
        ("mlp.down_proj", &[2, 3]),
    ];
    let mut tensors = vec![counting("embed_tokens.weight", &[5, 2]), counting("norm.weight", &[2])];
    tensors.extend(layer.iter().map(|(module, shape)| counting(&format!("layers.0.{module}.weight"), shape)));
    (config, Folder::new(&tensors))
}

/// Four layers, which take turns at the two mixers. Attention's projections are as wide as the hidden states.
fn hybrid() -> (Value, Folder) {
    let config = json!({
        "model_type": "qwen3_5_moe", "hidden_size": 8, "vocab_size": 5, "num_hidden_layers": 4,
        "max_position_embeddings": 64, "full_attention_interval": 2, "rms_norm_eps": 1e-6,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "partial_rotary_factor": 1,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 100, "factor": 2, "beta_fast": 32,
            "original_max_position_embeddings": 32,
        },
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 3, "linear_value_head_dim": 4,
        "linear_conv_kernel_dim": 4, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 3,
        "shared_expert_intermediate_size": 3,
    });
    let layer: &[(&str, &[usize])] = &[
        ("input_layernorm.weight", &[8]),
        ("self_attn.q_proj.weight", &[4, 8]),
        ("self_attn.k_proj.weight", &[2, 8]),
        ("self_attn.v_proj.weight", &[2, 8]),
        ("self_attn.q_norm.weight", &[2]),
        ("self_attn.k_norm.weight", &[2]),
        ("self_attn.o_proj.weight", &[8, 2]),
        ("linear_attn.in_proj_qkv.weight", &[14, 8]),
        ("linear_attn.in_proj_z.weight", &[8, 8]),
        ("linear_attn.in_proj_b.weight", &[2, 8]),
        ("linear_attn.in_proj_a.weight", &[2, 8]),
        ("linear_attn.conv1d.weight", &[14, 1, 4]),
        ("linear_attn.A_log", &[2]),
        ("linear_attn.dt_bias", &[2]),
        ("linear_attn.norm.weight", &[4]),
        ("linear_attn.out_proj.weight", &[8, 8]),
        ("post_attention_layernorm.weight", &[8]),
        ("mlp.gate.weight", &[2, 8]),
        ("mlp.experts.gate_up_proj", &[2, 6, 8]),
        ("mlp.experts.down_proj", &[2, 8, 3]),
        ("mlp.shared_expert.gate_proj.weight", &[3, 8]),
        ("mlp.shared_expert.up_proj.weight", &[3, 8]),
        ("mlp.shared_expert.down_proj.weight", &[8, 3]),
        ("mlp.shared_expert_gate.weight", &[1, 8]),
    ];
    let mut tensors = vec![counting("norm.weight", &[8])];
    tensors.extend(["embed_tokens.weight", "lm_head.weight"].map(|name| counting(name, &[5, 8])));
    for index in 0..4 {
        let other_mixer = ["self_attn.", "linear_attn."][index % 2];
        let own = layer.iter().filter(|(leaf, _)| !leaf.starts_with(other_mixer));
        tensors.extend(own.map(|(leaf, shape)| counting(&format!("layers.{index}.{leaf}"), shape)));
    }
    (config, Folder::new(&tensors))
}

/// Loads a folder under its config, with some settings changed.
fn load((mut config, folder): (Value, Folder), changes: Value) -> Result<Model> {
    if let (Some(config), Value::Object(changes)) = (config.as_object_mut(), changes) {
        config.extend(changes);
    }
    folder.write("config.json", config.to_string());
    Model::from_checkpoint(&spillway_models::open(folder.path())?)
}
