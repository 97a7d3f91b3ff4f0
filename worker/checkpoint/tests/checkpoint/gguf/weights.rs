//! Where the weights of a file are found, and what their bytes mean.

use serde_json::json;
use spillway_checkpoint::ROPE_FREQS;
use spillway_ir::{Format, Matrix};

use super::file::{File, write_shards};
use crate::folder::{Folder, assert_refused, counting};

fn first_column(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.cols];
    let mut first = |row| {
        matrix.view().decode_row(row, &mut values);
        values[0]
    };
    (0..matrix.rows).map(&mut first).collect()
}

#[test]
fn any_shard_their_folder_or_a_nameless_file_opens_the_model() {
    let folder = Folder::new(&[]);
    let mut paths = write_shards(&folder, &File::new("llama").shards());
    folder.write("mmproj-F16.gguf", "");
    paths.extend([folder.path().into(), folder.write("sha256-0a1b", File::new("llama").bytes())]);
    for path in paths {
        let checkpoint = spillway_models::open(&path).unwrap();
        assert_eq!(first_column(&checkpoint.matrix("embed_tokens.weight", 3, 2).unwrap()), [0.0, 2.0, 4.0]);
        assert_eq!(*checkpoint.vector("layers.0.input_layernorm.weight", &[2]).unwrap(), [0.0, 1.0]);
    }
}

#[test]
fn a_folder_with_safetensors_means_those() {
    let folder = Folder::new(&[counting("model.norm.weight", &[2])]);
    folder.write("model.gguf", File::new("llama").bytes());
    assert!(spillway_models::open(folder.path()).unwrap().contains("norm.weight"));
}

#[test]
fn both_ids_of_tq3_1s_are_read() {
    for id in [45, 46] {
        let checkpoint = File::new("qwen3").tensor("output.weight", id, &[3, 32], vec![0; 48]).open().unwrap();
        assert_eq!(checkpoint.matrix("lm_head.weight", 3, 32).unwrap().format, Format::Tq3_1S);
    }
}

#[test]
fn a_quantized_vector_is_decoded() {
    // Q8_0 with a scale of 0.5.
    let block = [0x00, 0x38].into_iter().chain(0..32).collect();
    let checkpoint = File::new("qwen3").tensor("output_norm.weight", 8, &[32], block).open().unwrap();
    let wanted: Vec<f32> = (0..32u8).map(|code| f32::from(code) / 2.0).collect();
    assert_eq!(*checkpoint.vector("norm.weight", &[32]).unwrap(), *wanted);
}

#[test]
fn experts_may_have_a_tensor_each() {
    let mut file = File::new("llama").settings(json!({"expert_count": 2, "expert_used_count": 1}));
    for (name, value) in ["gate.0", "up.0", "down.0", "gate.1", "up.1", "down.1"].into_iter().zip(0u8..) {
        file = file.floats(&format!("blk.0.ffn_{name}.weight"), &[value.into()]);
    }
    let experts = file.open().unwrap().experts("layers.0.mlp.experts", 2, 1, 1).unwrap();
    let values: Vec<f32> = experts.iter().flat_map(|expert| expert.matrices()).flat_map(first_column).collect();
    assert_eq!(values, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
}

#[test]
fn values_that_would_give_nan_are_refused() {
    let file = File::new("qwen3").floats("blk.0.ssm_a", &[-1.0, 0.5]).floats("rope_freqs.weight", &[0.0, 1.0]);
    let file = file.tensor("output.weight", 40, &[1, 64], vec![0; 36]).floats("output.scale", &[f32::INFINITY]);
    let checkpoint = file.open().unwrap();
    assert_refused(checkpoint.vector("layers.0.linear_attn.A_log", &[2]), &["blk.0.ssm_a holds 0.5 at index 1"]);
    assert_refused(checkpoint.vector(ROPE_FREQS, &[2]), &["rope_freqs.weight holds 0 at index 0"]);
    assert_refused(checkpoint.matrix("lm_head.weight", 1, 64), &["output.scale holds inf"]);
}
