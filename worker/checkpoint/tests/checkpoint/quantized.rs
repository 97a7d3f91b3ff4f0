//! Quantized tensors at sizes and in states that the end-to-end tests, which check their meaning, do not reach.

use proptest::prelude::*;
use serde_json::json;
use spillway_checkpoint::{Checkpoint, Result};
use spillway_ir::{Format, Matrix};

use crate::folder::{Folder, Tensor, assert_refused, counting, header_and_data, join, mutate, mutations, seeded};
use crate::weights::{fp8_ones, row};

const LM_HEAD: &str = "lm_head.weight";

/// Bytes that differ from their neighbours, and are all sound as scales.
fn bytes(name: &str, dtype: &'static str, shape: &[usize]) -> Tensor {
    let byte = |index: usize| (index * 37 % if name.contains("scale") { 127 } else { 251 }) as u8;
    (name.into(), dtype, shape.into(), (0..shape.iter().product()).map(byte).collect())
}

fn scalar(name: &str, value: f32) -> Tensor {
    (name.into(), "F32", Vec::new(), value.to_le_bytes().into())
}

fn nvfp4(rows: usize, cols: usize) -> Vec<Tensor> {
    vec![
        bytes(LM_HEAD, "U8", &[rows, cols / 2]),
        bytes("lm_head.weight_scale", "F8_E4M3", &[rows, cols / 16]),
        scalar("lm_head.weight_scale_2", 0.25),
    ]
}

fn head(tensors: &[Tensor], rows: usize, cols: usize) -> Result<Matrix> {
    spillway_models::open(Folder::new(tensors).path())?.matrix(LM_HEAD, rows, cols)
}

/// Read in parts that start inside rows and blocks, as back ends do.
fn loaded(matrix: &Matrix) -> spillway_ir::Result<Vec<u8>> {
    const PART: usize = 200_003;
    let mut bytes = vec![0; matrix.data.len()];
    bytes.chunks_mut(PART).enumerate().try_for_each(|(index, part)| matrix.data.read_at(index * PART, part))?;
    Ok(bytes)
}

/// GGUF's blocks, made a nibble at a time.
fn blocks(codes: &[u8], scales: &[u8], group: usize, groups_per_block: usize) -> Vec<u8> {
    let mut out = Vec::new();
    for (codes, scales) in codes.chunks(groups_per_block * group / 2).zip(scales.chunks(groups_per_block)) {
        out.extend(scales);
        for codes in codes.chunks(group / 2) {
            let nibble = |col: usize| codes[col / 2] >> (4 * (col % 2)) & 15;
            out.extend((0..group / 2).map(|col| nibble(col) | nibble(col + group / 2) << 4));
        }
    }
    out
}

fn gpt_oss(tensors: &[Tensor]) -> (Folder, Checkpoint) {
    let folder = Folder::new(tensors);
    folder.write("config.json", r#"{"model_type": "gpt_oss"}"#);
    let checkpoint = spillway_models::open(folder.path()).unwrap();
    (folder, checkpoint)
}

#[test]
fn a_large_nvfp4_matrix_is_repacked_piece_by_piece() {
    let tensors = nvfp4(300, 2880);
    let matrix = head(&tensors, 300, 2880).unwrap();
    assert_eq!((matrix.format, &*matrix.scales), (Format::Nvfp4, &[0.25; 3][..]));
    assert!(loaded(&matrix).unwrap() == blocks(&tensors[0].3, &tensors[1].3, 16, 4));
}

#[test]
fn large_mxfp4_experts_take_alternate_rows() {
    let (width, groups) = (160, 90);
    let tensors = [
        bytes("layers.0.e.gate_up_proj_blocks", "U8", &[2, 2 * width, groups, 16]),
        bytes("layers.0.e.gate_up_proj_scales", "U8", &[2, 2 * width, groups]),
        bytes("layers.0.e.down_proj_blocks", "U8", &[2, 32 * groups, width / 32, 16]),
        bytes("layers.0.e.down_proj_scales", "U8", &[2, 32 * groups, width / 32]),
    ];
    let experts = gpt_oss(&tensors).1.experts("layers.0.e", 2, 32 * groups, width).unwrap();
    let all = blocks(&tensors[0].3, &tensors[1].3, 32, 1);
    let wanted: Vec<_> = all.chunks(17 * groups).skip(2 * width + 1).step_by(2).collect();
    assert!(loaded(&experts[1].up).unwrap() == wanted.concat());
}

#[test]
fn large_float_experts_are_transposed() {
    let (hidden, width) = (333, 170);
    let tensors = [
        counting("layers.0.e.gate_up_proj", &[2, hidden, 2 * width]),
        counting("layers.0.e.down_proj", &[2, width, hidden]),
    ];
    let experts = gpt_oss(&tensors).1.experts("layers.0.e", 2, hidden, width).unwrap();
    let stored_at = |row: usize| (0..hidden).map(move |col| (hidden + col) * 2 * width + 2 * row + 1);
    let wanted: Vec<u8> = (0..width).flat_map(stored_at).flat_map(|index| (index as f32).to_le_bytes()).collect();
    assert!(loaded(&experts[1].up).unwrap() == wanted);
}

#[test]
fn the_shape_of_fp8_scales_tells_what_they_cover() {
    let cases: [(&[usize], _, _); 5] = [
        (&[], Format::Fp8Block, [0.0, 0.0]),
        (&[1], Format::Fp8Block, [0.0, 0.0]),
        (&[130], Format::Fp8Row, [129.0, 129.0]),
        (&[130, 1], Format::Fp8Row, [129.0, 129.0]),
        (&[2, 2], Format::Fp8Block, [2.0, 3.0]),
    ];
    for (shape, format, ends) in cases {
        let matrix =
            head(&[fp8_ones(LM_HEAD, &[130, 130]), counting("lm_head.weight_scale", shape)], 130, 130).unwrap();
        let last = row(&matrix, 129);
        assert_eq!((matrix.format, [last[0], last[129]]), (format, ends));
    }
}

#[test]
fn only_rows_that_start_inside_an_fp8_block_are_widened() {
    let folder = Folder::new(&[
        fp8_ones("layers.0.e.gate_up_proj", &[2, 200, 2]),
        counting("layers.0.e.gate_up_proj_scale_inv", &[2, 2, 1]),
        counting("layers.0.e.down_proj", &[2, 2, 100]),
    ]);
    let expert = spillway_models::open(folder.path()).unwrap().experts("layers.0.e", 2, 2, 100).unwrap().remove(1);
    assert_eq!([expert.matrices()[0].format, expert.up.format], [Format::Fp8Block, Format::F32]);
    assert_eq!([row(&expert.up, 27), row(&expert.up, 28)], [[2.0; 2], [3.0; 2]]);
}

#[test]
fn unusable_block_scales_fail_the_load_rather_than_the_opening() {
    let mxfp4 = vec![bytes("lm_head.weight_packed", "U8", &[3, 32]), bytes("lm_head.weight_scale", "U8", &[3, 2])];
    for (mut tensors, code, shown) in [(nvfp4(3, 64), 0x7f, "0x7f"), (nvfp4(3, 64), 0xb8, "0xb8"), (mxfp4, 255, "0xff")]
    {
        tensors[1].3[5] = code;
        let matrix = head(&tensors, 3, 64).unwrap();
        assert_refused(loaded(&matrix), &["model.safetensors", "lm_head.weight_scale", shown, "index 5"]);
    }
}

#[test]
fn other_packings_are_refused_by_tensor() {
    let [codes, scales, global] = <[Tensor; 3]>::try_from(nvfp4(2, 64)).unwrap();
    let (packed, fp8) = (bytes("lm_head.weight_packed", "U8", &[2, 32]), fp8_ones(LM_HEAD, &[2, 64]));
    let scales_of = |dtype, groups| bytes("lm_head.weight_scale", dtype, &[2, groups]);
    let stray = |name| vec![bytes(name, "U8", &[2])];
    let cases: [(Vec<Tensor>, &[&str]); 16] = [
        (vec![codes.clone(), scales.clone()], &["lm_head.weight_scale_2 is missing"]),
        (vec![packed.clone(), scales.clone(), global.clone()], &["lm_head.weight_global_scale is missing"]),
        (vec![packed.clone()], &["weight_packed", "block scales are missing"]),
        (vec![codes.clone(), scales_of("F8_E4M3", 2), global.clone()], &["[2, 2]", "groups of 16", "[2, 4]"]),
        (vec![codes.clone(), scales_of("U8", 4), global], &["weight_scale is U8", "F8_E4M3"]),
        (vec![codes.clone(), scales.clone(), scalar("lm_head.weight_scale_2", f32::NAN)], &["scale_2 holds NaN"]),
        (vec![codes, scales.clone(), counting("lm_head.weight_scale_2", &[2])], &["scale_2 has shape [2]"]),
        (vec![packed, scales, scalar("lm_head.weight_global_scale", 0.0)], &["global_scale holds 0"]),
        (vec![("lm_head.weight_packed".into(), "I32", vec![2, 8], vec![0; 64])], &["INT4", "scales are missing"]),
        (vec![("lm_head.weight_packed".into(), "I8", vec![2, 32], vec![0; 64])], &["is I8", "U8 NVFP4"]),
        (vec![counting("lm_head.qweight", &[8, 2])], &["lm_head.qweight", "GPTQ or AWQ", "quantization_config"]),
        (vec![fp8, scales_of("U8", 4)], &["has shape [2, 4]", "per row [2, 1]"]),
        (vec![counting(LM_HEAD, &[2, 64]), scalar("lm_head.weight_scale", 2.0)], &["is f32", "lm_head.weight_scale"]),
        (stray("lm_head.weight.absmax"), &["bitsandbytes"]),
        (stray("lm_head.pre_quant_scale"), &["AWQ"]),
        (stray("lm_head.weight_zero_point"), &["zero points"]),
    ];
    for (tensors, parts) in cases {
        assert_refused(head(&tensors, 2, 64), &[parts, &["model.safetensors"]].concat());
    }
    assert_refused(head(&nvfp4(2, 80), 2, 80), &["80 columns", "multiple of 64"]);
    let zeros = ("lm_head.weight_zero_point".into(), "F8_E4M3", vec![1], vec![0]);
    assert_eq!(head(&[nvfp4(2, 64), vec![zeros]].concat(), 2, 64).unwrap().format, Format::Nvfp4);
}

#[test]
fn other_quantizations_are_refused_by_setting() {
    let folder = Folder::new(&[counting("norm.weight", &[1])]);
    let compressed = |weights| {
        let groups = json!({"g": {"weights": weights}});
        json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups})
    };
    let cases = [
        (json!({"quant_method": "hqq"}), "quantization_config.quant_method is \"hqq\""),
        (json!({"quant_method": "awq", "version": "gemv"}), "version is \"gemv\""),
        (json!({"quant_method": "awq", "backend": "llm-awq"}), "backend is \"llm-awq\""),
        (json!({"quant_method": "gptq", "bits": 8}), "bits is 8"),
        (json!({"quant_method": "gptq", "group_size": 16}), "group_size is 16"),
        (json!({"quant_method": "gptq", "group_size": 128, "desc_act": true}), "desc_act is true"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "checkpoint_format is \"marlin\""),
        (json!({"quant_method": "auto-round", "data_type": "mx_fp"}), "data_type is \"mx_fp\""),
        (json!({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}), "auto_round:mlx"),
        (json!({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}), "rotated weights"),
        (json!({"group_size": 64, "bits": 4}), "quant_method is missing"),
        (json!({"quant_method": "fp8", "weight_block_size": [64, 64]}), "weight_block_size is [64,64]"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "fmt is \"e5m2\""),
        (json!({"quant_algo": "NVFP4", "group_size": 32}), "group_size is 32"),
        (json!({"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}), "a.quant_algo"),
        (json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}), "rotated weights"),
        (json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}), "bitmask"),
        (compressed(json!({"type": "int", "num_bits": 8})), "g.weights.num_bits is 8"),
        (compressed(json!({"type": "int", "num_bits": 4, "actorder": "group"})), "actorder is \"group\""),
        (
            json!({
                "quant_method": "compressed-tensors", "format": "int-quantized",
                "config_groups": {"g": {"weights": {"type": "int"}}},
            }),
            "8-bit int-quantized",
        ),
        (compressed(json!({"type": "float", "num_bits": 6})), "num_bits is 6"),
        (compressed(json!({"type": "float", "symmetric": false})), "symmetric is false"),
        (compressed(json!({"type": "float", "strategy": "group"})), "strategy is \"group\""),
        (compressed(json!({"type": "float", "block_structure": [1, 128]})), "block_structure is [1,128]"),
        (compressed(json!({"type": "float", "num_bits": 4, "group_size": 64})), "group_size is 64"),
    ];
    for (settings, reason) in cases {
        folder.write("config.json", json!({"quantization_config": settings, "text_config": {"a": 1}}).to_string());
        assert_refused(spillway_models::open(folder.path()), &["config.json", reason]);
    }
    folder.write("config.json", "{}");
    folder.write("hf_quant_config.json", json!({"quantization": {"quant_algo": "W4A16_AWQ"}}).to_string());
    assert_refused(spillway_models::open(folder.path()), &["hf_quant_config.json", "quant_algo is \"W4A16_AWQ\""]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn changed_headers_are_refused_or_load(changes in mutations()) {
        let experts = vec![
            bytes("layers.0.e.gate_up_proj_blocks", "U8", &[2, 2, 1, 16]),
            bytes("layers.0.e.gate_up_proj_scales", "U8", &[2, 2, 1]),
            fp8_ones("layers.0.e.down_proj", &[2, 32, 1]),
            counting("layers.0.e.down_proj_scale", &[2]),
        ];
        let (header, data) = header_and_data(&[nvfp4(1, 64), experts].concat());
        let folder = Folder::new(&[]);
        folder.write("model.safetensors", join(&mutate(header, changes), &data));
        if let Ok(checkpoint) = spillway_models::open(folder.path()) {
            let (head, experts) = (checkpoint.matrix(LM_HEAD, 1, 64), checkpoint.experts("layers.0.e", 2, 32, 1));
            for matrix in experts.iter().flatten().flat_map(|expert| expert.matrices()).chain(&head) {
                prop_assert!(loaded(matrix).err().is_none_or(|error| error.to_string().contains("scale")));
            }
        }
    }
}
