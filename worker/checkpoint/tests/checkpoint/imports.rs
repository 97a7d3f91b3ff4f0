//! Q4NX's tiles, and that no Q4NX header or FTW index gives more than a one-line refusal.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use spillway_checkpoint::Result;
use spillway_checkpoint::q4nx::{Order, TILE_COLS, TILE_ROWS, Tile, pack, unpack};

use crate::folder::{Folder, Tensor, assert_refused, counting, header_and_data, join, mutate, mutations, seeded};
use crate::mutations::is_one_line;

/// Rows of blocks whose scales and offsets BF16 holds exactly.
fn blocks(kind: Tile, across: usize, byte: impl Fn(usize) -> u8) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..across * kind.bytes()).map(byte).collect();
    for block in bytes.chunks_mut(kind.format().block_bytes()) {
        for number in block[..if kind == Tile::Q8_0 { 2 } else { 4 }].chunks_mut(2) {
            (number[0], number[1]) = (number[0] & 0xf8, number[1] & 0xbf | 0x04);
        }
    }
    bytes
}

fn packed(kind: Tile, order: Order, blocks: &[u8]) -> Vec<u8> {
    let mut tiles = vec![0; blocks.len()];
    pack(kind, order, blocks, &mut tiles);
    tiles
}

#[test]
fn a_code_lies_where_the_formula_puts_it() {
    let (row, col) = (21, 77);
    for (order, index) in [(Order::P16, 4096 + 16 * col + 5), (Order::P32, 32 * col + row)] {
        let mut rows = vec![0; 8704];
        rows[(8 * row + 2) * 34 + 2 + 13] = 9;
        assert_eq!(packed(Tile::Q8_0, order, &rows).iter().position(|&code| code == 9), Some(512 + index));
        let mut rows = vec![0; 5120];
        rows[(8 * row + 2) * 20 + 4 + 13] = 9;
        assert_eq!(packed(Tile::Q4_1, order, &rows).iter().position(|&code| code == 0x90), Some(1024 + index / 2));
    }
}

fn q4nx_tensors() -> Vec<Tensor> {
    let mut rows = blocks(Tile::Q8_0, 1, |index| (index * index / 7 % 100) as u8);
    rows.chunks_mut(34).enumerate().for_each(|(index, block)| block[2 + index * 5 % 32] = 127);
    let tiles = |name: &str| (name.into(), "I8", vec![1, 1, 8704], packed(Tile::Q8_0, Order::P32, &rows));
    vec![
        tiles("lm_head.weight"),
        tiles("model.layers.0.self_attn.q_proj.weight"),
        counting("model.norm.weight", &[2]),
        counting("model.layers.0.linear_attn.ssm_conv1d.weight", &[2, 3]),
        counting("model.layers.0.linear_attn.ssm_beta_proj.weight", &[3, 2]),
    ]
}

fn read_q4nx(header: &Value, data: &[u8]) -> Result<()> {
    let folder = Folder::new(&[]);
    folder.write("config.json", r#"{"model_type": "qwen3_5", "num_attention_heads": 2}"#);
    folder.write("model.q4nx", join(header, data));
    let checkpoint = spillway_models::open(folder.path())?;
    checkpoint.vector("norm.weight", &[2])?;
    checkpoint.vector("layers.0.linear_attn.conv1d.weight", &[3, 1, 2])?;
    checkpoint.decoded("layers.0.linear_attn.in_proj_b.weight", 2, 3)?;
    checkpoint.decoded("layers.0.self_attn.q_proj.weight", 4, 64)?;
    checkpoint.decoded("lm_head.weight", 3, 50).map(drop)
}

#[test]
fn a_scale_that_is_not_finite_is_refused() {
    let (header, mut data) = header_and_data(&q4nx_tensors());
    read_q4nx(&header, &data).unwrap();
    data[..2].copy_from_slice(&[0xc0, 0x7f]);
    assert_refused(read_q4nx(&header, &data), &["lm_head.weight", "the scale NaN"]);
}

/// A layer with two NVFP4 experts of 64 × 64, and FP8 attention, in which every byte is 1.
fn ftw_index() -> Value {
    let tensors: [(&str, &str, &[usize], usize); 10] = [
        ("model.layers.0.self_attn.qkv_proj.weight", "float8_e4m3fn", &[512, 128], 1),
        ("model.layers.0.self_attn.qkv_proj.weight_scale_inv", "bfloat16", &[4, 1], 2),
        ("model.layers.0.mlp.gate.weight", "bfloat16", &[2, 64], 2),
        ("model.norm.weight", "bfloat16", &[64], 2),
        ("gate_up_packed#L00000", "uint8", &[2, 128, 32], 1),
        ("gate_up_scale#L00000", "float8_e4m3fn", &[2, 128, 4], 1),
        ("gate_up_global#L00000", "float32", &[2, 128], 4),
        ("down_packed", "uint8", &[2, 64, 32], 1),
        ("down_scale", "float8_e4m3fn", &[2, 64, 4], 1),
        ("down_global", "float16", &[2, 64], 2),
    ];
    let mut end = 0;
    let tensors = tensors.map(|(name, dtype, shape, size)| {
        let (start, kind) = (end, if name.starts_with("model.") { "weight" } else { "experts_bank" });
        end += size * shape.iter().product::<usize>();
        json!({"name": name, "kind": kind, "dtype": dtype, "shape": shape, "global_off": start, "nbytes": end - start})
    });
    let shards = [(0, 50_000), (50_000, 50_000)].map(|(at, n)| json!({"file": "a.ftw", "global_off": at, "nbytes": n}));
    json!({"format": "freetoken_weight", "version": 1, "quant_format": "nvfp4", "tensors": tensors, "shards": shards})
}

fn ftw_config() -> Value {
    json!({"model_type": "qwen3_5_moe", "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 2})
}

fn read_ftw(index: &Value, config: &Value, shard: &[u8]) -> Result<()> {
    let folder = Folder::new(&[]);
    folder.write("config.json", config.to_string());
    folder.write("a.ftw", shard);
    let checkpoint = spillway_models::open(&folder.write("freetoken_weight.json", index.to_string()))?;
    checkpoint.vector("norm.weight", &[64])?;
    checkpoint.matrix("layers.0.self_attn.v_proj.weight", 128, 128)?;
    checkpoint.experts("layers.0.mlp.experts", 2, 64, 64)?;
    checkpoint.decoded("layers.0.mlp.experts.1.up_proj.weight", 64, 64).map(drop)
}

#[test]
fn global_scales_that_differ_within_a_matrix_are_refused() {
    let (index, mut shard) = (ftw_index(), vec![1; 50_000]);
    read_ftw(&index, &ftw_config(), &shard).unwrap();
    shard[index["tensors"][6]["global_off"].as_u64().unwrap() as usize - 50_000 + 8] = 2;
    assert_refused(read_ftw(&index, &ftw_config(), &shard), &["gate_up_global#L00000", "different scales"]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn unpacking_undoes_packing(
        kind in select(&[Tile::Q4_1, Tile::Q8_0][..]),
        order in select(&Order::ALL[..]),
        groups in 1..=16_usize,
        noise in prop::collection::vec(any::<u8>(), 251),
    ) {
        let (format, cols) = (kind.format(), 32 * groups);
        let rows = blocks(kind, cols.div_ceil(TILE_COLS), |index| noise[index % noise.len()]);
        let mut found = vec![0; TILE_ROWS * format.row_bytes(cols)];
        unpack(kind, order, &packed(kind, order, &rows), &mut found).unwrap();
        for (found, row) in found.chunks(format.row_bytes(cols)).zip(rows.chunks(rows.len() / TILE_ROWS)) {
            prop_assert!(row.starts_with(found));
        }
    }

    #[test]
    fn changed_q4nx_headers(changes in mutations()) {
        let (header, data) = header_and_data(&q4nx_tensors());
        prop_assert!(is_one_line(read_q4nx(&mutate(header, changes), &data)));
    }

    #[test]
    fn changed_ftw_indexes(changes in mutations()) {
        let files = mutate(json!([ftw_index(), ftw_config()]), changes);
        prop_assert!(is_one_line(read_ftw(&files[0], &files[1], &[1; 50_000])));
    }
}
