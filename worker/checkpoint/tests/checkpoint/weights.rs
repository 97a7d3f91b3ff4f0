use serde_json::json;
use spillway_ir::Matrix;

use crate::folder::{Folder, Tensor, counting, safetensors};

/// An FP8 tensor in which every code means 1.
pub fn fp8_ones(name: &str, shape: &[usize]) -> Tensor {
    (name.into(), "F8_E4M3", shape.into(), vec![0x38; shape.iter().product()])
}

pub fn row(matrix: &Matrix, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.cols];
    matrix.view().decode_row(row, &mut values);
    values
}

#[test]
fn every_published_prefix_gives_the_same_name() {
    for prefix in ["", "model.", "model.language_model.", "language_model.", "language_model.model."] {
        let strays = ["model.visual.norm.weight", "mtp.norm.weight", "model.mtp.layers.0.x"].map(|n| counting(n, &[5]));
        let folder = Folder::new(&[&strays[..], &[counting(&format!("{prefix}norm.weight"), &[3])]].concat());
        let checkpoint = spillway_models::open(folder.path()).unwrap();
        assert_eq!(*checkpoint.vector("norm.weight", &[3]).unwrap(), [0.0, 1.0, 2.0]);
        assert!(!checkpoint.contains("layers.0.x"));
    }
}

#[test]
fn fused_experts_are_slices_of_the_file() {
    let folder = Folder::new(&[
        counting("model.layers.0.block_sparse_moe.input_linear.weight", &[2, 6, 2]),
        counting("model.layers.0.block_sparse_moe.output_linear.weight", &[2, 2, 3]),
    ]);
    folder.write("config.json", r#"{"model_type": "granitemoe"}"#);
    let experts = spillway_models::open(folder.path()).unwrap().experts("layers.0.mlp.experts", 2, 2, 3).unwrap();
    assert_eq!(row(experts[1].matrices()[0], 0), [12.0, 13.0]);
    assert_eq!(row(&experts[1].up, 2), [22.0, 23.0]);
    assert_eq!(row(&experts[1].down, 1), [9.0, 10.0, 11.0]);
    assert_eq!(experts[0].up.data.bytes().as_ptr_range().end, experts[1].matrices()[0].data.bytes().as_ptr());
}

#[test]
fn fused_fp8_experts_get_their_own_scales() {
    let folder = Folder::new(&[
        fp8_ones("layers.0.e.gate_up_proj", &[2, 256, 130]),
        counting("layers.0.e.gate_up_proj_scale_inv", &[2, 2, 2]),
        fp8_ones("layers.0.e.down_proj", &[2, 130, 128]),
        counting("layers.0.e.down_proj_scale_inv", &[2, 2, 1]),
    ]);
    let experts = spillway_models::open(folder.path()).unwrap().experts("layers.0.e", 2, 130, 128).unwrap();
    assert_eq!(experts[1].matrices().map(|matrix| &*matrix.scales), [[4.0, 5.0], [6.0, 7.0], [2.0, 3.0]]);
}

#[test]
fn a_projection_that_is_fused_by_heads_stays_fp8_and_keeps_each_blocks_scale() {
    let fused = "model.layers.0.linear_attn.in_proj_qkvz.weight";
    let folder = Folder::new(&[fp8_ones(fused, &[1536, 2]), counting(&format!("{fused}_scale_inv"), &[12, 1])]);
    let config = json!({"model_type": "qwen3_next", "linear_num_key_heads": 2, "linear_num_value_heads": 4});
    folder.write("config.json", config.to_string());
    let checkpoint = spillway_models::open(folder.path()).unwrap();
    let read = |module, rows| checkpoint.matrix(&format!("layers.0.linear_attn.{module}.weight"), rows, 2).unwrap();
    assert_eq!(*read("in_proj_qkv", 1024).scales, [0.0, 6.0, 1.0, 7.0, 2.0, 3.0, 8.0, 9.0]);
    assert_eq!(*read("in_proj_z", 512).scales, [4.0, 5.0, 10.0, 11.0]);
    checkpoint.expect_all_used().unwrap();
}

#[test]
fn e8m0_scales_reach_below_the_normal_floats() {
    let scales = ("lm_head.scale".into(), "F8_E8M0", vec![2, 2], vec![0, 126, 130, 254]);
    let folder = Folder::new(&[fp8_ones("lm_head.weight", &[129, 129]), scales]);
    let matrix = spillway_models::open(folder.path()).unwrap().matrix("lm_head.weight", 129, 129).unwrap();
    assert_eq!(*matrix.scales, [-127, -1, 3, 127].map(|power| 2f64.powi(power) as f32));
}

#[test]
fn the_index_decides_which_shards_and_copies_count() {
    let folder = Folder::new(&[]);
    let first = folder.write("a.safetensors", safetensors(&[counting("norm.a", &[1]), counting("norm.b", &[9])]));
    folder.write("b.safetensors", safetensors(&[counting("norm.b", &[2])]));
    folder.write("stale.safetensors", "not read");
    let weight_map = json!({"norm.a": "a.safetensors", "norm.b": "b.safetensors", "mtp.fc": "absent.safetensors"});
    folder.write("model.safetensors.index.json", json!({"weight_map": weight_map}).to_string());
    for path in [folder.path(), &first] {
        let checkpoint = spillway_models::open(path).unwrap();
        assert!(checkpoint.contains("norm.a"));
        assert_eq!(*checkpoint.vector("norm.b", &[2]).unwrap(), [0.0, 1.0]);
    }
}

#[test]
fn a_named_file_wins_over_its_neighbours() {
    let folder = Folder::new(&[counting("norm.old", &[1])]);
    let checkpoint =
        spillway_models::open(&folder.write("新 v2.safetensors", safetensors(&[counting("norm.new", &[1])])));
    assert_eq!(["norm.old", "norm.new"].map(|name| checkpoint.as_ref().unwrap().contains(name)), [false, true]);
}

#[test]
fn shards_without_an_index_are_all_read() {
    let folder = Folder::new(&[]);
    folder.write("a.safetensors", safetensors(&[counting("norm.a", &[1])]));
    folder.write("b.safetensors", safetensors(&[counting("norm.b", &[1])]));
    folder.write("._a.safetensors", "what macOS leaves on other file systems");
    let checkpoint = spillway_models::open(folder.path()).unwrap();
    assert!(checkpoint.contains("norm.a") && checkpoint.contains("norm.b"));
}

#[test]
fn a_nested_config_loads_as_windows_saves_it() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    let config = json!({
        "model_type": "outer", "hidden_size": 1, "tie_word_embeddings": true,
        "text_config": {"model_type": "inner", "hidden_size": 64.0, "tie_word_embeddings": false},
    });
    folder.write("config.json", format!("\u{feff}{config:#}\n").replace('\n', "\r\n"));
    let checkpoint = spillway_models::open(folder.path()).unwrap();
    let config = checkpoint.config();
    assert_eq!(config.get::<String>("model_type").unwrap().unwrap(), "outer");
    assert_eq!(config.size("hidden_size", None).unwrap(), 64);
    assert!(config.flag("tie_word_embeddings").unwrap());
}
