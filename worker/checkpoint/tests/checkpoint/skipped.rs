//! A stored tensor is used, listed as one that may be skipped, or refused.

use spillway_checkpoint::Result;

use crate::folder::{Folder, assert_refused, counting, safetensors};

/// Reads one matrix of a checkpoint that also holds `extra`.
fn read_with(extra: &str) -> Result<()> {
    let folder = Folder::new(&[counting("lm_head.weight", &[2, 2]), counting(extra, &[2, 2])]);
    let checkpoint = spillway_models::open(folder.path())?;
    checkpoint.matrix("lm_head.weight", 2, 2)?;
    checkpoint.expect_all_used()
}

#[test]
fn any_other_tensor_is_refused_by_name() {
    for name in [
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "base_model.model.lm_head.lora_B.default.weight",
        "model.layers.0.mlp.gate.e_score_correction_bias",
        "model.layers.0.mlp.block_scale",
        "model.layers.0.self_attn.indexer.k_proj.weight",
        "model.embed_positions.weight",
        "lm_head.weight_scale_2",
        "lm_head.weight_packed",
        "score.weight",
    ] {
        assert_refused(read_with(name), &["model.safetensors", &format!("tensor {name} ")]);
    }
}

#[test]
fn what_cannot_change_the_output_is_skipped() {
    for name in [
        "model.visual.blocks.0.attn.qkv.weight",
        "audio_tower.conv1.weight",
        "mtp.fc.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "lm_head.input_scale",
        "lm_head.weight_shape",
        "model.layers.0.self_attn.k_proj.k_scale",
        "model.layers.0.mlp.experts.gate_up_proj_input_scale",
        "model.layers.0.mlp.up_proj.input_global_scale",
    ] {
        read_with(name).unwrap();
    }
}

#[test]
fn an_adapter_beside_the_weights_is_refused() {
    for name in [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapters.safetensors",
        "adapters.npz",
        "0000100_adapters.safetensors",
        "pytorch_lora_weights.safetensors",
    ] {
        let folder = Folder::new(&[counting("norm.weight", &[1])]);
        folder.write(name, "");
        for path in [folder.path(), &folder.path().join("model.safetensors")] {
            assert_refused(spillway_models::open(path), &[name, "merge"]);
        }
    }
}

#[test]
fn an_adapter_is_known_by_its_tensors_and_a_merged_model_is_none() {
    let (folder, adapter) = (Folder::new(&[counting("norm.weight", &[1])]), Folder::new(&[counting("q.lora_a", &[1])]));
    let (weights, other) = (folder.path().join("lora.safetensors"), folder.path().join("tuned.safetensors"));
    std::fs::rename(folder.path().join("model.safetensors"), &weights).unwrap();
    for name in ["lora.md", "vision_adapter.pt", "lora-model-00001-of-00002.bin"] {
        folder.write(name, "");
    }
    spillway_models::open(folder.path()).unwrap();
    std::fs::copy(&weights, &other).unwrap();
    spillway_models::open(&weights).unwrap();
    std::fs::copy(adapter.path().join("model.safetensors"), &other).unwrap();
    assert_refused(spillway_models::open(&weights), &["tuned.safetensors", "merge"]);
}

#[test]
fn a_draft_head_may_lie_beside_a_trunk_but_holds_nothing_unknown() {
    let read_with = |extra: &str| {
        let folder = Folder::new(&[counting("norm.weight", &[1])]);
        let tensors = [counting("mtp.layers.0.x", &[1]), counting(extra, &[1])];
        let path = folder.write("head.safetensors", safetensors(&tensors));
        let head = spillway_models::open(folder.path())?.open_draft_head(&path, true)?.unwrap();
        head.vector("layers.0.x", &[1])?;
        head.expect_all_used()
    };
    for name in
        ["model.layers.0.mlp.up_proj.weight", "mtp.fc.input_scale", "mtp.layers.0.self_attn.indexer.k_proj.weight"]
    {
        read_with(name).unwrap();
    }
    for name in ["mtp.layers.0.extra.weight", "mtp.fc.lora_A.weight", "d2t"] {
        assert_refused(read_with(name), &["head.safetensors", &format!("tensor {name} ")]);
    }
}
