//! The cases for hyper-connections, the n-gram embedding and sparse attention.

use spillway_ir::Format::{Bf16, F32, Fp8Block, Iq4Nl, Q4K, Q8_0};
use spillway_ir::{Attention, Format, GatedDelta, HyperLinear, HyperPost, HyperPre, Indexer, Ngram, NgramGate, Op};

use super::cases::{BRIEF, Table, USUAL};
use super::models;
use super::ops::UNSET;
use crate::noise::Noise;
use crate::probe::Coverage;

const FEW: Coverage = Coverage { distinct_rows: 5, few: true, ..BRIEF };
/// Qwen3.8-Flash-Next's streams, their width, and the rank of their hyper-connection.
pub const FLASH: [usize; 3] = [4, 2560, 320];
/// Its narrow matmuls, named by their columns and rows.
const NARROW: [(&str, usize, usize); 3] =
    [("narrow-10240x4", 10240, 4), ("narrow-10240x320", 10240, 320), ("narrow-320x10240", 320, 10240)];

impl Noise {
    pub fn hyper_pre(&mut self, [down, up]: [Format; 2], [streams, width, rank]: [usize; 3], gated: bool) -> HyperPre {
        let all = streams * width;
        HyperPre {
            input: UNSET,
            streams,
            // The matmuls' outputs are divided by the streams, and would otherwise hardly move the sigmoids.
            norm: self.vector(all, 1.5 * streams as f32, 1.0),
            eps: 1e-6,
            down: self.matrix(down, rank, all),
            up: self.matrix(up, all, rank),
            gates: gated.then(|| (self.vector(streams * all, 0.0, 0.5 / (all as f32).sqrt()), UNSET)),
            out: UNSET,
        }
    }

    fn hyper_linear(&mut self, format: Format, [streams, rows, cols]: [usize; 3]) -> Op {
        let (norm, weights) = (self.vector(streams * cols, 1.0, 0.3), self.matrix(format, rows, cols));
        Op::HyperLinear(HyperLinear { input: UNSET, streams, norm, eps: 1e-6, weights, out: UNSET })
    }

    /// Each hash of up to `tokens` tokens has `heads` heads. Multiples of the multipliers pass 32 bits.
    pub fn ngram(&mut self, format: Format, [tokens, heads, cols]: [usize; 3]) -> Ngram {
        let heads: Vec<_> = (0..((tokens - 1) * heads) as u32).map(|head| 70 * head..71 * head + 53).collect();
        let table = self.matrix(format, heads[heads.len() - 1].end as usize, cols);
        let multipliers = (0..tokens).map(|_| self.seed() >> 18 | 1).collect();
        Ngram { table, multipliers, heads, boundary: 7, out: UNSET }
    }

    pub fn ngram_gate(&mut self, [streams, width, taps, dilation]: [usize; 4]) -> NgramGate {
        let [key_norm, query_norm, conv_norm] = [(); 3].map(|()| self.vector(streams * width, 1.0, 0.3));
        let conv = self.vector(streams * width * taps, 0.0, 0.6);
        NgramGate {
            input: UNSET,
            streams,
            key_norm,
            query_norm,
            conv_norm,
            eps: 1e-2,
            taps,
            dilation,
            conv,
            out: UNSET,
        }
    }

    pub fn sparse(&mut self, shape: [usize; 4], [heads, dim, group, budget]: [usize; 4]) -> Attention {
        let [query_norm, key_norm] = [(); 2].map(|()| self.vector(dim, 1.0, 0.3));
        let indexer = Some(Indexer { heads, dim, group, budget, query_norm, key_norm });
        Attention { indexer, ..self.attention(shape, true, true) }
    }
}

fn hyper_post(streams: usize, width: usize, gated: bool) -> Op {
    Op::HyperPost(HyperPost { input: UNSET, width, streams, gates: gated.then_some(UNSET), out: UNSET })
}

/// The narrow matmuls on one format, where its blocks fit them.
fn narrow(table: &mut Table, noise: &mut Noise, format: Format, products: &[(&'static str, usize, usize)]) {
    table.coverage = FEW;
    for &(name, cols, rows) in products.iter().filter(|(_, cols, _)| cols % format.block_cols() == 0) {
        table.add(name, Op::Linear(noise.linear(&[(format, rows)], cols, false, None)));
    }
}

/// Files fall back to a small block for a width that large ones do not divide.
fn flash_hyper_pre(noise: &mut Noise, format: Format) -> Op {
    let up = if FLASH[2].is_multiple_of(format.block_cols()) { format } else { Q8_0 };
    Op::HyperPre(noise.hyper_pre([format, up], FLASH, true))
}

pub fn quick(table: &mut Table, noise: &mut Noise) {
    for &format in Format::ALL {
        narrow(table, noise, format, &NARROW[..if format == Q8_0 { 3 } else { 1 }]);
        table.coverage = BRIEF;
        let block = format.block_cols();
        table.add("cell", Op::HyperPre(noise.hyper_pre([format; 2], [2, 128, block.max(64)], true)));
        table.add("cell", noise.hyper_linear(format, [2, 37, block.max(128)]));
        table.add("cell", Op::Ngram(noise.ngram(format, [3, 1, 160usize.next_multiple_of(block)])));
    }
    table.coverage = FEW;
    table.add("narrow", flash_hyper_pre(noise, Q8_0));
    table.coverage = BRIEF;
    table.add("odd", Op::HyperPre(noise.hyper_pre([F32; 2], [3, 67, 13], true)));
    table.add("sliced", Op::HyperPre(noise.hyper_pre([Bf16; 2], [4, 1408, 64], true)));
    table.add("ungated", Op::HyperPre(noise.hyper_pre([Fp8Block; 2], [3, 256, 320], false)));
    table.add("mixed", Op::HyperPre(noise.hyper_pre([Q4K, Iq4Nl], [4, 128, 64], true)));
    table.add("odd", noise.hyper_linear(F32, [3, 67, 67]));
    table.add("odd", hyper_post(3, 67, true));
    table.add("tiled", hyper_post(4, 1280, true));
    table.add("start", hyper_post(4, 128, false));

    table.coverage = USUAL;
    table.add("dim160", Op::Ngram(noise.ngram(Bf16, [3, 8, 160])));
    table.add("odd", Op::Ngram(noise.ngram(Fp8Block, [5, 3, 7])));
    table.add("odd", Op::NgramGate(noise.ngram_gate([3, 67, 2, 2])));
    table.add("one-tap", Op::NgramGate(noise.ngram_gate([2, 8, 1, 3])));
    for (name, shape) in [("sigmoid-odd", [1, 3, 24, 20]), ("sigmoid", [1, 3, 64, 64])] {
        table.add(name, Op::GatedDelta(GatedDelta { sigmoid_gate: true, ..noise.gated_delta(shape, 4) }));
    }
    // With one head, half of all groups tie at 0.
    table.add("ties", Op::Attention(noise.sparse([2, 1, 16, 4], [1, 6, 2, 20])));
    table.add("dim256-group12", Op::Attention(noise.sparse([12, 1, 256, 64], [4, 128, 4, 5])));
    table.add("within-budget", Op::Attention(noise.sparse([4, 2, 16, 4], [2, 32, 4, 18])));
    table.coverage.long = 1200;
    table.add("long", Op::Attention(noise.sparse([2, 1, 16, 4], [4, 16, 1, 150])));

    table.coverage = Coverage { poison: true, ..USUAL };
    table.add("after-nan", Op::Attention(noise.sparse([4, 2, 16, 4], [2, 32, 4, 3])));
    table.add("after-nan", Op::NgramGate(noise.ngram_gate([4, 64, 4, 3])));
    table.coverage = USUAL;
    table.add_program("streams", models::streams(Bf16));
}

/// The widths of Qwen3.8-Flash-Next. Its indexer's budget is passed after 2,051 tokens.
pub fn full(table: &mut Table, noise: &mut Noise) {
    const NAME: &str = "flash-next";
    for &format in Format::ALL {
        if format != Q8_0 {
            narrow(table, noise, format, &NARROW[1..]);
            table.add("narrow", flash_hyper_pre(noise, format));
        }
    }
    let [streams, width, _] = FLASH;
    table.coverage = Coverage { long: 2300, ..USUAL };
    table.add(NAME, flash_hyper_pre(noise, Bf16));
    table.add(NAME, Op::Attention(noise.sparse([24, 2, 256, 64], [4, 128, 4, 512])));
    table.coverage = USUAL;
    table.add(NAME, hyper_post(streams, width, true));
    table.add(NAME, noise.hyper_linear(Bf16, [streams, width, width]));
    table.add(NAME, Op::NgramGate(noise.ngram_gate([streams, width, 4, 3])));
    table.add(NAME, Op::GatedDelta(GatedDelta { sigmoid_gate: true, ..noise.gated_delta([16, 48, 128, 128], 4) }));
    table.add(NAME, Op::Moe(noise.moe(Fp8Block, [width, 640, 10, 512], Some(640))));
}
