//! The table of cases. A quick one takes about 10⁸ multiply-adds at most.

use std::sync::Arc;

use spillway_backend::Format::{Bf16, F16, F32, Fp8Block};
use spillway_backend::{Attention, Embed, Feed, Format, Matrix, Moe, Norm, Op, Program, Sample};

use super::models;
use super::ops::UNSET;
use crate::noise::Noise;
use crate::probe::{Effort, alone};

pub struct Case {
    pub name: &'static str,
    pub program: Arc<Program>,
    pub effort: Effort,
}

struct Table {
    cases: Vec<Case>,
    effort: Effort,
}

impl Table {
    fn add(&mut self, name: &'static str, op: Op) {
        self.add_program(name, alone(op));
    }

    fn add_program(&mut self, name: &'static str, program: Program) {
        self.cases.push(Case { name, program: Arc::new(program), effort: self.effort });
    }
}

fn embed(table: Matrix, scale: f32) -> Op {
    Op::Embed(Embed { table, scale, out: UNSET })
}

fn norm(noise: &mut Noise, width: usize) -> Op {
    Op::Norm(Norm { input: UNSET, weight: noise.vector(width, 1.0, 0.3), eps: 1e-5, out: UNSET })
}

fn feed(noise: &mut Noise, format: Format, hidden: usize, inner: usize, scale: f32) -> Op {
    Op::Feed(Feed { input: UNSET, mlp: noise.mlp(format, hidden, inner), scale, out: UNSET })
}

fn sample(head: Matrix, vocabulary: usize) -> Op {
    Op::Sample(Sample { input: UNSET, head, scale: 2.0, vocabulary })
}

/// Every score from such a matrix ties.
fn zeros(rows: usize, cols: usize) -> Matrix {
    Matrix { format: Bf16, rows, cols, data: vec![0; 2 * rows * cols].into(), scales: [].into() }
}

/// `odd` widths suit no vector, `ragged` ones are multiples of 16 with partial blocks, and `tiled` ones suit tensor cores.
pub fn quick() -> Vec<Case> {
    let noise = &mut Noise::new(4);
    let mut table = Table { cases: Vec::new(), effort: Effort { distinct_rows: 37, long: 0, poison: false } };
    for &format in Format::ALL {
        table.add("odd", embed(noise.matrix(format, 131, 141), 1.7));
        table.add("tiled", embed(noise.matrix(format, 256, 256), 1.0));

        table.add("odd", Op::Linear(noise.linear(&[(format, 131), (format, 7)], 141, true, None)));
        table.add("odd-add", Op::Linear(noise.linear(&[(format, 37)], 67, true, Some(0.3))));
        table.add("ragged", Op::Linear(noise.linear(&[(format, 144), (format, 48)], 272, false, Some(1.0))));
        table.add("tiled", Op::Linear(noise.linear(&[(format, 256), (format, 128)], 256, false, None)));
        table.add("tiled-add", Op::Linear(noise.linear(&[(format, 139), (format, 2)], 384, true, Some(0.3))));
        table.add("tiled-deep", Op::Linear(noise.linear(&[(format, 40)], 2176, false, Some(1.0))));

        table.add("odd", feed(noise, format, 67, 141, 0.3));
        table.add("ragged", feed(noise, format, 144, 80, 1.0));
        table.add("tiled", feed(noise, format, 128, 256, 0.3));

        let odd = noise.moe(format, [141, 35, 3, 7], Some(21));
        table.add("odd", Op::Moe(Moe { normalize: false, scale: 0.3, ..odd }));
        table.add("ragged", Op::Moe(noise.moe(format, [48, 144, 4, 40], None)));
        table.add("tiled", Op::Moe(noise.moe(format, [256, 128, 2, 8], Some(128))));
        let deep = noise.moe(format, [128, 256, 2, 5], None);
        table.add("tiled-deep", Op::Moe(Moe { normalize: false, scale: 0.3, ..deep }));

        table.add("odd", sample(noise.matrix(format, 203, 141), 150));
        table.add("tiled", sample(noise.matrix(format, 2304, 128), 2200));
    }
    let mixed = [(Fp8Block, 130), (F32, 5), (F16, 9), (Bf16, 3)];
    table.add("odd", Op::Linear(noise.linear(&mixed, 141, true, Some(0.3))));
    table.add("tiled", Op::Linear(noise.linear(&[(Fp8Block, 256), (Bf16, 32), (Bf16, 32)], 256, false, None)));
    table.add("ties", Op::Moe(Moe { router: zeros(6, 128), ..noise.moe(Bf16, [128, 128, 2, 6], None) }));
    table.add("all-chosen", Op::Moe(noise.moe(Bf16, [64, 32, 3, 3], None)));
    table.add("ties", sample(zeros(70, 128), 50));
    table.add("few-ids", sample(noise.matrix(Bf16, 16, 128), 11));
    table.add("odd", norm(noise, 67));
    table.add("tiled", norm(noise, 2048));

    let small = noise.attention([3, 3, 16, 16], false, false);
    table.add("dim16-group1", Op::Attention(Attention { rotary_scale: 1.1, ..small }));
    table.add("dim16-group2-gated", Op::Attention(noise.attention([4, 2, 16, 4], true, true)));
    table.add("dim64-group3", Op::Attention(noise.attention([6, 2, 64, 64], false, false)));
    table.add("dim128-group1", Op::Attention(noise.attention([2, 2, 128, 0], false, false)));
    table.add("dim128-group2-normed", Op::Attention(noise.attention([4, 2, 128, 128], false, true)));
    table.add("dim256-group8-gated", Op::Attention(noise.attention([8, 1, 256, 64], true, true)));

    table.add("dim16", Op::GatedDelta(noise.gated_delta([2, 4, 16, 16], 4)));
    table.add("odd", Op::GatedDelta(noise.gated_delta([2, 6, 24, 20], 3)));
    table.add("dim64", Op::GatedDelta(noise.gated_delta([2, 2, 64, 32], 2)));
    table.add("dim128", Op::GatedDelta(noise.gated_delta([2, 4, 128, 128], 4)));

    table.add_program("hybrid", models::hybrid(Fp8Block));
    table.add_program("hybrid", models::hybrid(Bf16));
    table.add_program("dense", models::dense(F32));

    table.effort.long = 500;
    table.add("dim64-long", Op::Attention(noise.attention([2, 1, 64, 64], false, false)));

    table.effort = Effort { long: 0, poison: true, ..table.effort };
    table.add("after-nan", Op::Attention(noise.attention([2, 1, 64, 64], false, false)));
    table.add("after-nan", Op::GatedDelta(noise.gated_delta([1, 2, 128, 128], 4)));
    table.add("after-nan", Op::Moe(noise.moe(Bf16, [128, 128, 2, 6], None)));
    table.cases
}

/// The widths of Qwen3.6-35B-A3B, over a context of 2,400 tokens.
pub fn full() -> Vec<Case> {
    const NAME: &str = "qwen3.6";
    let noise = &mut Noise::new(5);
    let mut table = Table { cases: Vec::new(), effort: Effort { distinct_rows: 61, long: 2300, poison: false } };
    for format in [Fp8Block, Bf16] {
        let attention = [(format, 8192), (format, 512), (format, 512)];
        table.add("qwen3.6-attention", Op::Linear(noise.linear(&attention, 2048, false, None)));
        let delta = [(format, 8192), (format, 4096), (Bf16, 32), (Bf16, 32)];
        table.add("qwen3.6-delta", Op::Linear(noise.linear(&delta, 2048, false, None)));
        table.add("qwen3.6-out", Op::Linear(noise.linear(&[(format, 2048)], 4096, false, Some(1.0))));
        table.add(NAME, feed(noise, format, 2048, 512, 1.0));
        table.add(NAME, Op::Moe(noise.moe(format, [2048, 512, 8, 256], Some(512))));
    }
    table.add(NAME, Op::Attention(noise.attention([16, 2, 256, 64], true, true)));
    table.add(NAME, Op::GatedDelta(noise.gated_delta([16, 32, 128, 128], 4)));
    table.add(NAME, norm(noise, 2048));
    let head = noise.matrix(Bf16, 248_320, 2048);
    table.add(NAME, embed(head.clone(), 1.0));
    table.effort = Effort { distinct_rows: 13, long: 0, poison: false };
    table.add(NAME, sample(head, 248_070));
    table.cases
}
