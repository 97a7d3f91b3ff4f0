use serde_json::json;
use spillway_checkpoint::Checkpoint;

use crate::folder::{Folder, Tensor, assert_refused, counting, join, safetensors};
use crate::weights::fp8_ones;

#[test]
fn damaged_weights_files() {
    let whole = safetensors(&[counting("norm.weight", &[100])]);
    let (cut, size) = (format!("has {} bytes", whole.len() - 1), format!("need {}", whole.len()));
    let entry = |dtype, size: u64| json!({"norm.weight": {"dtype": dtype, "shape": [size], "data_offsets": [0, 4]}});
    let cases: [(Vec<u8>, &[&str]); 8] = [
        (Vec::new(), &["truncated", "has 0 bytes"]),
        (whole[..20].into(), &["truncated", "has 20 bytes", "the header needs"]),
        (whole[..whole.len() - 1].into(), &["truncated", "norm.weight", &cut, &size]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n".into(), &["git lfs pull"]),
        (b"<!DOCTYPE html><title>Sign in</title>".into(), &["not a safetensors file"]),
        (join(&entry("F32", 2), &[0; 4]), &["norm.weight", "F32 [2]", "0 to 4"]),
        (join(&entry("F32", u64::MAX), &[0; 4]), &["norm.weight", "18446744073709551615"]),
        (join(&entry("Q9", 1), &[0; 4]), &["norm.weight", "Q9"]),
    ];
    for (bytes, parts) in cases {
        let folder = Folder::new(&[]);
        folder.write("model.safetensors", bytes);
        assert_refused(Checkpoint::open(folder.path()), &[parts, &["model.safetensors"]].concat());
    }
}

#[test]
fn absent_and_stray_files() {
    let folder = Folder::new(&[]);
    assert_refused(Checkpoint::open(folder.path()), &["no .safetensors file"]);
    assert_refused(Checkpoint::open(&folder.write("model.gguf", "GGUF")), &["model.gguf", "neither"]);
    assert_refused(Checkpoint::open(&folder.path().join("typo")), &["typo"]);
    for (shard, reason) in [("b.safetensors", "missing"), ("../b.safetensors", "outside"), ("/b", "outside")] {
        folder.write("model.safetensors.index.json", json!({"weight_map": {"norm.weight": shard}}).to_string());
        assert_refused(Checkpoint::open(folder.path()), &[shard, reason]);
    }
}

#[test]
fn damaged_configs() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    let cases: [(&[u8], &str); 4] = [
        (b"{\n\"a\": 1,\n}", "line 3"),
        (b"[]", "expected a map"),
        (b"\xff\xfe{\0}\0", "save it as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ];
    for (bytes, reason) in cases {
        folder.write("config.json", bytes);
        assert_refused(Checkpoint::open(folder.path()), &["config.json", reason]);
    }
}

#[test]
fn other_quantizations() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    let cases = [
        (json!({"quant_method": "awq"}), "quantization_config.quant_method is \"awq\""),
        (json!({"quant_method": "fp8"}), "weight_block_size is missing"),
        (json!({"quant_method": "fp8", "weight_block_size": [64, 64]}), "weight_block_size is [64,64]"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "fmt is \"e5m2\""),
    ];
    for (settings, reason) in cases {
        folder.write("config.json", json!({"quantization_config": settings, "text_config": {"a": 1}}).to_string());
        assert_refused(Checkpoint::open(folder.path()), &[reason]);
    }
}

#[test]
fn unusable_tensors() {
    let codes = fp8_ones("lm_head.weight", &[2, 3]);
    let cases: [(Vec<Tensor>, &[&str]); 7] = [
        (vec![counting("norm.weight", &[1])], &["lm_head.weight is missing"]),
        (vec![counting("lm_head.weight", &[3, 2])], &["model.safetensors", "lm_head.weight", "[3, 2]", "[2, 3]"]),
        (vec![("lm_head.weight".into(), "I8", vec![2, 3], vec![0; 6])], &["lm_head.weight is I8"]),
        (vec![counting("lm_head.weight", &[2, 3]), counting("model.lm_head.weight", &[2, 3])], &["repeats"]),
        (vec![codes.clone()], &["lm_head.weight_scale_inv are missing"]),
        (vec![codes.clone(), counting("lm_head.weight_scale_inv", &[2, 1])], &["scale_inv", "[2, 1]", "[1, 1]"]),
        (vec![codes, ("lm_head.scale".into(), "U8", vec![1, 1], vec![255])], &["lm_head.scale holds NaN"]),
    ];
    for (tensors, parts) in cases {
        let opened = Checkpoint::open(Folder::new(&tensors).path());
        assert_refused(opened.and_then(|checkpoint| checkpoint.matrix("lm_head.weight", 2, 3)), parts);
    }
}

#[test]
fn unusable_experts() {
    let mut tensors = vec![
        fp8_ones("layers.0.e.gate_up_proj", &[1, 4, 2]),
        counting("layers.0.e.gate_up_proj_scale_inv", &[1, 1, 1]),
        counting("layers.0.e.down_proj", &[1, 2, 2]),
        fp8_ones("layers.1.e.1.gate_proj.weight", &[2, 2]),
    ];
    tensors.extend(["gate", "up", "down"].map(|part| counting(&format!("layers.1.e.0.{part}_proj.weight"), &[2, 2])));
    let folder = Folder::new(&tensors);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_refused(checkpoint.experts("layers.0.e", 1, 2, 2), &["gate_up_proj", "width 2", "multiple of 128"]);
    assert_refused(checkpoint.experts("layers.1.e", 2, 2, 2), &["e.1.gate_proj.weight is F8_E4M3, but must be F32"]);
}
