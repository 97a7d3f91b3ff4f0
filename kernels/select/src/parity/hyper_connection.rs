//! The cases for hyper-connections, the n-gram embedding and sparse attention.

use spillway_ir::Format::{Bf16, F32, Fp8Block, Iq4Nl, Q4K, Q8_0};
use spillway_ir::{Format, GatedDelta, Noise, Op};

use super::cases::{BRIEF, Table, USUAL};
use super::models;
use crate::probe::Coverage;

const FEW: Coverage = Coverage { distinct_rows: 5, few: true, ..BRIEF };
/// Qwen3.8-Flash-Next's streams, their width, and the rank of their hyper-connection.
pub const FLASH: [usize; 3] = [4, 2560, 320];
/// Its narrow matmuls, named by their columns and rows.
const NARROW: [(&str, usize, usize); 3] =
    [("narrow-10240x4", 10240, 4), ("narrow-10240x320", 10240, 320), ("narrow-320x10240", 320, 10240)];

/// The narrow matmuls on one format, where its blocks fit them.
fn narrow(table: &mut Table, noise: &mut Noise, format: Format, matmuls: &[(&'static str, usize, usize)]) {
    table.coverage = FEW;
    for &(name, cols, rows) in matmuls.iter().filter(|(_, cols, _)| cols % format.block_cols() == 0) {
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
    }
    table.coverage = FEW;
    table.add("narrow", flash_hyper_pre(noise, Q8_0));
    table.coverage = BRIEF;
    table.add("odd", Op::HyperPre(noise.hyper_pre([F32; 2], [3, 67, 13], true)));
    table.add("sliced", Op::HyperPre(noise.hyper_pre([Bf16; 2], [4, 1408, 64], true)));
    table.add("ungated", Op::HyperPre(noise.hyper_pre([Fp8Block; 2], [3, 256, 320], false)));
    table.add("mixed", Op::HyperPre(noise.hyper_pre([Q4K, Iq4Nl], [4, 128, 64], true)));
    table.add("odd", Op::HyperLinear(noise.hyper_linear(F32, [3, 67, 67])));

    table.coverage = USUAL;
    table.add("dim160", Op::Ngram(noise.ngram(Bf16, [3, 8, 160])));
    table.add("odd", Op::Ngram(noise.ngram(Fp8Block, [5, 3, 7])));
    for (name, shape) in [("sigmoid-odd", [1, 3, 24, 20]), ("sigmoid", [1, 3, 64, 64])] {
        table.add(name, Op::GatedDelta(GatedDelta { sigmoid_gate: true, ..noise.gated_delta(shape, 4) }));
    }
    // With one head, half of all groups tie at 0.
    table.add("ties", Op::Attention(noise.sparse([2, 1, 16, 4], [1, 6, 2, 20])));
    table.add("dim256-group12", Op::Attention(noise.sparse([12, 1, 256, 64], [4, 128, 4, 5])));
    table.add("within-budget", Op::Attention(noise.sparse([4, 2, 16, 4], [2, 32, 4, 18])));
    table.add("by-head-odd", Op::Attention(noise.sparse_by_head([6, 3, 16, 4], [22, 2, 5])));
    table.coverage = Coverage { long: 300, poison: true, ..USUAL };
    table.add("by-head-pages", Op::Attention(noise.sparse_by_head([2, 2, 16, 4], [32, 128, 1])));
    table.coverage = Coverage { long: 1200, ..USUAL };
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
    table.add("minimax-m3", Op::Attention(noise.sparse_by_head([64, 4, 128, 64], [128, 128, 15])));
    table.add(NAME, Op::Attention(noise.sparse([24, 2, 256, 64], [4, 128, 4, 512])));
    table.coverage = USUAL;
    table.add(NAME, Op::HyperPost(noise.hyper_post(streams, width, true)));
    table.add(NAME, Op::HyperLinear(noise.hyper_linear(Bf16, [streams, width, width])));
    table.add(NAME, Op::NgramGate(noise.ngram_gate([streams, width, 4, 3])));
    table.add(NAME, Op::GatedDelta(GatedDelta { sigmoid_gate: true, ..noise.gated_delta([16, 48, 128, 128], 4) }));
    table.add(NAME, Op::Moe(noise.moe(Fp8Block, [width, 640, 10, 512], Some(640))));
}
