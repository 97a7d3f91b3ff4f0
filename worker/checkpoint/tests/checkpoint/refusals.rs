use serde_json::json;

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
        assert_refused(spillway_models::open(folder.path()), &[parts, &["model.safetensors"]].concat());
    }
}

#[test]
fn absent_and_stray_files() {
    let folder = Folder::new(&[]);
    assert_refused(spillway_models::open(folder.path()), &["model.safetensors: the file is missing"]);
    assert_refused(spillway_models::open(&folder.write("model.bin", "PK")), &["model.bin", "neither"]);
    assert_refused(spillway_models::open(&folder.path().join("typo")), &["typo"]);
    for (shard, reason) in [("b.safetensors", "missing"), ("../b.safetensors", "outside"), ("/b", "outside")] {
        folder.write("model.safetensors.index.json", json!({"weight_map": {"norm.weight": shard}}).to_string());
        assert_refused(spillway_models::open(folder.path()), &[shard, reason]);
    }
}

#[test]
fn damaged_configs() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    let cases: [(&[u8], &str); 6] = [
        (b"{\r\n  \"rope_theta\": NaN\r\n}", "line 2 column 17, near `\"rope_theta\": NaN`"),
        (b"// mine\n{}", "near `// mine`"),
        (b"{\n\"a\": 1,\n}", "line 3"),
        (b"[]", "expected a map"),
        (b"\xff\xfe{\0}\0", "save it as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ];
    for (bytes, reason) in cases {
        folder.write("config.json", bytes);
        assert_refused(spillway_models::open(folder.path()), &["config.json", reason]);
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
        (vec![codes.clone()], &["neither lm_head.weight_scale nor lm_head.weight_scale_inv"]),
        (vec![codes.clone(), counting("lm_head.weight_scale_inv", &[1, 3])], &["scale_inv", "[1, 3]", "[1, 1]"]),
        (vec![codes, ("lm_head.scale".into(), "U8", vec![1, 1], vec![255])], &["lm_head.scale holds NaN"]),
    ];
    for (tensors, parts) in cases {
        let opened = spillway_models::open(Folder::new(&tensors).path());
        assert_refused(opened.and_then(|checkpoint| checkpoint.matrix("lm_head.weight", 2, 3)), parts);
    }
}

#[test]
fn experts_of_different_formats() {
    let modules = ["0.gate", "0.up", "0.down", "1.gate", "1.down"];
    let mut tensors = Vec::from(modules.map(|module| counting(&format!("layers.0.e.{module}_proj.weight"), &[2, 2])));
    tensors.extend([fp8_ones("layers.0.e.1.up_proj.weight", &[2, 2]), counting("layers.0.e.1.up_proj.scale", &[])]);
    let experts = spillway_models::open(Folder::new(&tensors).path()).unwrap().experts("layers.0.e", 2, 2, 2);
    assert_refused(experts, &["e.1.up_proj.weight is fp8-block, but must be f32"]);
}
