//! The table of cases. A quick one takes about 10⁸ multiply-adds at most.

use std::sync::Arc;

use spillway_ir::Format::{Bf16, F16, F32, Fp8Block, Fp8Row, Iq3S, Iq4Nl, Mxfp4, Nvfp4, Q4K, Q5_0, Q5K, Q6K, Q8_0};
use spillway_ir::{
    Activation, Attention, Buf, Embed, Ffn, Format, GatedDelta, Matrix, Mlp, Moe, Noise, Op, Program, Router, Sample,
    Scoring, SharedExpert,
};

use super::{families, hyper_connection, latent, models, placement};
use crate::probe::{Coverage, alone};

pub const USUAL: Coverage = Coverage {
    distinct_rows: 37,
    long: 0,
    poison: false,
    brief: false,
    few: false,
    every_size: false,
    outliers: false,
    rope_offsets: false,
};
pub const BRIEF: Coverage = Coverage { distinct_rows: 13, brief: true, ..USUAL };

/// With a limit that a good share of the values pass.
const CLAMPED: Activation = Activation::Clamped { alpha: 1.702, limit: 1.1 };

pub struct Case {
    pub name: &'static str,
    pub program: Arc<Program>,
    pub coverage: Coverage,
}

pub struct Table {
    cases: Vec<Case>,
    pub coverage: Coverage,
}

impl Table {
    pub fn add(&mut self, name: &'static str, op: Op) {
        self.add_program(name, alone(op));
    }

    pub fn add_program(&mut self, name: &'static str, program: Program) {
        self.cases.push(Case { name, program: Arc::new(program), coverage: self.coverage });
    }
}

fn embed(table: Matrix, scale: f32) -> Op {
    Op::Embed(Embed { table, scale, out: Buf::UNSET })
}

pub fn ffn(mlp: Mlp, scale: f32) -> Op {
    Op::Ffn(Ffn { input: Buf::UNSET, mlp, scale, out: Buf::UNSET })
}

fn unnormalized(moe: Moe) -> Op {
    Op::Moe(Moe { router: Router { normalize: false, ..moe.router }, scale: 0.3, ..moe })
}

fn sample(head: Matrix, vocabulary: usize) -> Op {
    Op::Sample(Sample { scale: 2.0, ..Sample::new(Buf::UNSET, head, vocabulary) })
}

/// Every score from such a matrix ties.
fn zeros(rows: usize, cols: usize) -> Matrix {
    Matrix::new(Bf16, rows, cols, vec![0; 2 * rows * cols].into(), [].into()).expect("the bytes fit the shape")
}

pub fn quick() -> Vec<Case> {
    let noise = &mut Noise::new(4);
    let mut table = Table { cases: Vec::new(), coverage: BRIEF };
    examples(&mut table, noise);
    table.coverage = USUAL;
    for format in [F32, F16, Bf16, Fp8Block, Fp8Row, Nvfp4, Mxfp4, Q4K] {
        shapes(&mut table, noise, format);
    }
    mixtures(&mut table, noise);
    biases(&mut table, noise);
    edges(&mut table, noise);
    mixers(&mut table, noise);

    table.coverage = USUAL;
    for format in [Fp8Block, Bf16, Nvfp4, Q4K] {
        table.add_program("hybrid", models::hybrid(format));
    }
    table.add_program("dense", models::dense(F32));
    hyper_connection::quick(&mut table, noise);
    placement::quick(&mut table);
    super::fp8_cache::quick(&mut table);
    extremes(&mut table, noise);
    families::quick(&mut table, noise);
    latent::quick(&mut table, noise);
    images(&mut table, noise);
    table.cases
}

/// Attention over images: M-RoPE, a tower's, and Gemma's sliding layers.
fn images(table: &mut Table, noise: &mut Noise) {
    table.coverage = Coverage { long: 140, ..USUAL };
    let windowed = Attention { window: Some(37), ..noise.attention([2, 1, 64, 64], false, true) };
    let cases = [
        ("images-mrope", noise.attention([2, 1, 64, 16], true, true), false),
        ("images-sparse", noise.sparse([2, 1, 64, 16], [2, 64, 4, 5]), false),
        ("images-tower", noise.attention([2, 2, 80, 72], false, false), true),
        ("images-window", windowed, true),
    ];
    for (name, op, bidirectional) in cases {
        table.add(name, noise.with_images(op, bidirectional));
    }
}

/// What each op offers of itself: on every format if it has matrices, and otherwise once and with a longer script.
fn examples(table: &mut Table, noise: &mut Noise) {
    for &format in Format::ALL {
        for (name, op) in Op::examples(noise, format) {
            let has_matrices = !op.own_matrices().is_empty();
            table.coverage = if has_matrices { BRIEF } else { USUAL };
            if has_matrices || format == Format::ALL[0] {
                table.add(name, op);
            }
        }
    }
}

/// `odd` widths suit no vector, `ragged` ones are multiples of 16 with partial blocks, and `tiled` ones suit tensor
/// cores. Each is rounded up to whole blocks of the format.
fn shapes(table: &mut Table, noise: &mut Noise, format: Format) {
    let fit = |cols: usize| cols.next_multiple_of(format.block_cols());
    table.add("odd", embed(noise.matrix(format, 131, fit(141)), 1.7));
    table.add("tiled", embed(noise.matrix(format, 256, 256), 1.0));

    table.add("odd", Op::Linear(noise.linear(&[(format, 131), (format, 7)], fit(141), true, None)));
    table.add("odd-add", Op::Linear(noise.linear(&[(format, 37)], fit(67), true, Some(0.3))));
    table.add("ragged", Op::Linear(noise.linear(&[(format, 144), (format, 48)], fit(272), false, Some(1.0))));
    table.add("tiled", Op::Linear(noise.linear(&[(format, 256), (format, 128)], 256, false, None)));
    table.add("tiled-add", Op::Linear(noise.linear(&[(format, 139), (format, 2)], fit(384), true, Some(0.3))));
    table.add("tiled-deep", Op::Linear(noise.linear(&[(format, 40)], fit(2176), false, Some(1.0))));

    table.add("odd", ffn(noise.mlp(format, fit(67), fit(141)), 0.3));
    table.add("ragged", ffn(noise.mlp(format, fit(144), fit(80)), 1.0));
    table.add("tiled", ffn(noise.mlp(format, fit(128), 256), 0.3));

    let odd = noise.moe(format, [fit(141), fit(35), 3, 7], Some(fit(21)));
    table.add("odd", unnormalized(odd));
    table.add("ragged", Op::Moe(noise.moe(format, [fit(48), fit(144), 4, 40], None)));
    table.add("tiled", Op::Moe(noise.moe(format, [256, fit(128), 2, 8], Some(fit(128)))));
    let deep = noise.moe(format, [fit(128), 2 * fit(128), 2, 5], None);
    table.add("tiled-deep", unnormalized(deep));

    table.add("odd", sample(noise.matrix(format, 203, fit(141)), 150));
    table.add("tiled", sample(noise.matrix(format, 2304, fit(128)), 2200));
}

/// Ops whose matrices differ in format or in scale.
fn mixtures(table: &mut Table, noise: &mut Noise) {
    let mixed = [(Fp8Block, 130), (F32, 5), (F16, 9), (Bf16, 3)];
    table.add("odd", Op::Linear(noise.linear(&mixed, 141, true, Some(0.3))));
    table.add("tiled", Op::Linear(noise.linear(&[(Fp8Block, 256), (Bf16, 32), (Bf16, 32)], 256, false, None)));

    table.coverage = BRIEF;
    let scaled = [(Fp8Row, 128), (Fp8Row, 5), (Nvfp4, 133), (Nvfp4, 16), (Bf16, 3)];
    table.add("mixed", Op::Linear(noise.linear(&scaled, 128, true, None)));
    let packed = [(Q4K, 72), (Q6K, 17), (Q8_0, 7), (Iq3S, 16), (F32, 3)];
    table.add("mixed", Op::Linear(noise.linear(&packed, 256, false, Some(1.0))));

    // Files fall back to a small block for a width that large ones do not divide.
    for (formats, inner) in [([Q4K, Q4K, Q6K], 256), ([Q4K, Q4K, Q5_0], 96), ([Q5K, Iq4Nl, Nvfp4], 128)] {
        table.add("mixed", ffn(noise.mlps(1, formats, 256, inner).remove(0), 1.0));
        let others =
            Moe { router: Router::softmax(noise.matrix(F32, 5, 256), 2), ..noise.moe(Q8_0, [256, 32, 2, 5], Some(64)) };
        table.add("mixed", Op::Moe(Moe { experts: noise.mlps(5, formats, 256, inner), ..others }));
    }
    let router = Router::softmax(noise.matrix(Q8_0, 6, 128), 2);
    table.add("packed-router", Op::Moe(Moe { router, ..noise.moe(Q8_0, [128, 128, 2, 6], None) }));
    table.coverage = USUAL;
}

/// Biases on experts and routers, and the clamped activation.
fn biases(table: &mut Table, noise: &mut Noise) {
    for (name, is_biased) in [("sigmoid", false), ("sigmoid-selection-bias", true)] {
        let moe = noise.moe(Bf16, [128, 128, 3, 40], Some(128));
        let selection_bias = is_biased.then(|| noise.vector(40, 4.0, 0.2));
        let router =
            Router { scoring: Scoring::Sigmoid, selection_bias, normalize: is_biased, scale: 2.5, ..moe.router };
        table.add(name, Op::Moe(Moe { router, ..moe }));
    }
    for (name, format, [hidden, inner], activation) in [
        ("clamped-odd", F32, [67, 35], CLAMPED),
        ("clamped-odd", Mxfp4, [96, 160], CLAMPED),
        ("clamped-tiled", Mxfp4, [192, 192], CLAMPED),
        ("clamped-tiled", Bf16, [128, 128], CLAMPED),
        ("clamped-tiled", Format::Mxfp8, [256, 256], CLAMPED),
        ("biased", Fp8Block, [128, 128], Activation::Silu),
    ] {
        let mlp = noise.mlp(format, hidden, inner);
        table.add(name, ffn(noise.biased(mlp, activation), 0.3));
        let moe = noise.moe(format, [hidden, inner, 2, 6], (format != Mxfp4).then_some(inner));
        table.add(name, Op::Moe(noise.biased_moe(moe, activation)));
    }
    table.add("clamped-unbiased", ffn(Mlp { activation: CLAMPED, ..noise.mlp(Bf16, 128, 128) }, 1.0));
}

fn edges(table: &mut Table, noise: &mut Noise) {
    table.add(
        "ties",
        Op::Moe(Moe { router: Router::softmax(zeros(6, 128), 2), ..noise.moe(Bf16, [128, 128, 2, 6], None) }),
    );
    table.add("all-chosen", Op::Moe(noise.moe(Bf16, [64, 32, 3, 3], None)));
    table.add("ties", sample(zeros(70, 128), 50));
    table.add("few-ids", sample(noise.matrix(Bf16, 16, 128), 11));
    table.add("wide", Op::Linear(noise.linear(&[(Mxfp4, 33)], 2880, true, None)));

    // Only the smallest block scales, half of which are subnormal.
    let mut linear = noise.linear(&[(Nvfp4, 80)], 128, false, None);
    let (matrix, size) = (&mut linear.weights[0], Nvfp4.block_bytes());
    let shrunk = matrix.data.bytes().iter().enumerate().map(|(at, byte)| if at % size < 4 { byte & 15 } else { *byte });
    (matrix.data, matrix.scales) = (Vec::from_iter(shrunk).into(), [2.0].into());
    table.add("small-scales", Op::Linear(linear));

    // Every scale's code, though no quantizer writes a signed one or NaN.
    let mut linear = noise.linear(&[(Nvfp4, 32)], 128, false, None);
    let matrix = &mut linear.weights[0];
    let mut bytes = matrix.data.bytes().to_vec();
    bytes.chunks_mut(size).flat_map(|block| &mut block[..4]).zip(0..=u8::MAX).for_each(|(scale, code)| *scale = code);
    matrix.data = bytes.into();
    table.add("cell-scales", embed(matrix.clone(), 1.0));
    table.add("cell-scales", Op::Linear(linear));

    let moe = Noise::new(6).moe(Bf16, [128, 128, 2, 6], Some(64));
    let shared = moe.shared.map(|shared| SharedExpert { gate: None, ..shared });
    table.add("shared-ungated", Op::Moe(Moe { shared, ..moe }));
}

/// Values that f16 tensor cores must scale, and steps that fill a GEMM's widest tile.
fn extremes(table: &mut Table, noise: &mut Noise) {
    table.coverage = Coverage { outliers: true, ..BRIEF };
    for format in [Fp8Block, Bf16, Q4K] {
        table.add("outliers", Op::Linear(noise.linear(&[(format, 131)], 512, false, None)));
        table.add("outliers", ffn(noise.mlp(format, 256, 256), 1.0));
    }
    table.coverage.brief = false;
    table.add("outliers", Op::Attention(noise.attention([2, 1, 64, 64], false, false)));

    table.coverage = Coverage { every_size: true, ..USUAL };
    for (format, cols) in [(Fp8Block, 320), (F32, 128), (Q4K, 256)] {
        table.add("many-tokens", Op::Linear(noise.linear(&[(format, 131)], cols, true, None)));
    }
    table.add("many-tokens", Op::Moe(noise.moe(Fp8Block, [128, 128, 3, 4], None)));
}

/// Attention and the delta rule.
fn mixers(table: &mut Table, noise: &mut Noise) {
    table.add("dim64-group3", Op::Attention(noise.attention([6, 2, 64, 64], false, false)));
    table.add("dim128-group1", Op::Attention(noise.attention([2, 2, 128, 0], false, false)));
    table.add("dim128-group2-normed", Op::Attention(noise.attention([4, 2, 128, 128], false, true)));
    table.add("dim256-group8-gated", Op::Attention(noise.attention([8, 1, 256, 64], true, true)));

    table.add("dim64", Op::GatedDelta(noise.gated_delta([2, 2, 64, 32], 2)));
    table.add("dim128", Op::GatedDelta(noise.gated_delta([2, 4, 128, 128], 4)));
    for (name, shape) in [("interleaved-odd", [2, 6, 24, 20]), ("interleaved", [2, 4, 128, 128])] {
        table.add(name, Op::GatedDelta(GatedDelta { interleaved: true, ..noise.gated_delta(shape, 4) }));
    }

    table.add("drafts", Op::Attention(Attention { drafts: true, ..noise.attention([4, 2, 16, 4], true, true) }));
    table.add("sinks", noise.windowed([4, 2, 64], None, true));
    table.add("window1", noise.windowed([2, 1, 64], Some(1), false));
    table.add("window5-sinks-dim16", noise.windowed([3, 1, 16], Some(5), true));
    table.add("window19-sinks", noise.windowed([8, 1, 64], Some(19), true));
    table.add("window70", noise.windowed([2, 1, 128], Some(70), false));

    table.coverage.long = 500;
    table.add("dim64-long", Op::Attention(noise.attention([2, 1, 64, 64], false, false)));
    table.add("window128-sinks-long", noise.windowed([2, 1, 64], Some(128), true));
    table.add("window300-long", noise.windowed([2, 1, 64], Some(300), false));

    table.coverage = Coverage { poison: true, ..USUAL };
    table.add("after-nan", Op::Attention(noise.attention([2, 1, 64, 64], false, false)));
    table.add("after-nan", Op::GatedDelta(noise.gated_delta([1, 2, 128, 128], 4)));
    table.add("after-nan", Op::Moe(noise.moe(Bf16, [128, 128, 2, 6], None)));

    table.coverage = Coverage { rope_offsets: true, ..USUAL };
    table.add("rope-offset", Op::Attention(Noise::new(6).attention([2, 1, 16, 16], false, true)));
}

/// The widths of Qwen3.6-35B-A3B and of gpt-oss-20b, over a context of 2,400 tokens.
pub fn full() -> Vec<Case> {
    const NAME: &str = "qwen3.6";
    let noise = &mut Noise::new(5);
    let mut table = Table { cases: Vec::new(), coverage: Coverage { distinct_rows: 61, long: 2300, ..USUAL } };
    for format in [Fp8Block, Bf16, Fp8Row, Nvfp4, Q4K] {
        let attention = [(format, 8192), (format, 512), (format, 512)];
        table.add("qwen3.6-attention", Op::Linear(noise.linear(&attention, 2048, false, None)));
        let delta = [(format, 8192), (format, 4096), (Bf16, 32), (Bf16, 32)];
        table.add("qwen3.6-delta", Op::Linear(noise.linear(&delta, 2048, false, None)));
        table.add("qwen3.6-out", Op::Linear(noise.linear(&[(format, 2048)], 4096, false, Some(1.0))));
        table.add(NAME, ffn(noise.mlp(format, 2048, 512), 1.0));
        table.add(NAME, Op::Moe(noise.moe(format, [2048, 512, 8, 256], Some(512))));
    }
    table.add(NAME, Op::Attention(noise.attention([16, 2, 256, 64], true, true)));
    table.add(NAME, Op::GatedDelta(noise.gated_delta([16, 32, 128, 128], 4)));
    table.add("gpt-oss", noise.windowed([64, 8, 64], Some(128), true));
    table.add(NAME, Op::Norm(noise.norm(2048)));
    let head = noise.matrix(Bf16, 248_320, 2048);
    table.add(NAME, embed(head.clone(), 1.0));
    table.coverage = Coverage { distinct_rows: 13, ..USUAL };
    table.add(NAME, sample(head, 248_070));
    for format in [Nvfp4, Q6K] {
        table.add(NAME, sample(noise.matrix(format, 248_320, 2048), 248_070));
    }
    let moe = noise.moe(Mxfp4, [2880, 2880, 4, 32], None);
    table.add("gpt-oss", Op::Moe(noise.biased_moe(moe, CLAMPED)));
    hyper_connection::full(&mut table, noise);
    families::full(&mut table, noise);
    latent::full(&mut table, noise);
    table.cases
}
