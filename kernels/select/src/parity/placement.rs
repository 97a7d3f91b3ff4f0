//! Cases whose matrices lie elsewhere than on the device.

use spillway_ir::Format::{Bf16, Fp8Block};
use spillway_ir::Placement::{self, Cpu, Device, Mapped, Pinned};
use spillway_ir::{Noise, Op, Program};

use super::cases::{BRIEF, Table, USUAL, ffn};
use super::models;
use crate::probe::Coverage;

/// Gives the ops that have matrices the placements of `own` in turn. Each layer of experts has one for its router and
/// shared expert, and one for the routed ones.
fn placed(mut program: Program, own: &[Placement], layers: &[[Option<Placement>; 2]]) -> Program {
    let (mut own, mut layers) = (own.iter().copied().cycle(), layers.iter().copied());
    for op in program.ops.iter_mut().filter(|op| !op.own_matrices().is_empty()) {
        let chosen = if matches!(op, Op::Moe(_)) { layers.next().unwrap_or_default() } else { [own.next(), None] };
        for (matrices, placement) in op.matrices_mut().into_iter().zip(chosen) {
            matrices.into_iter().for_each(|matrix| matrix.placement = placement);
        }
    }
    program
}

pub fn quick(table: &mut Table) {
    let hybrid = |own, layers: [_; 2]| placed(models::hybrid(Fp8Block), own, &layers);
    let streams = |own| placed(models::streams(Bf16), own, &[]);
    // Either of a gated matmul's matrices may have the lower address.
    table.coverage = BRIEF;
    for (pinned, name) in ["homes-apart-gate", "homes-apart-up"].into_iter().enumerate() {
        let mut op = ffn(Noise::new(1).mlp(Fp8Block, 128, 128), 1.0);
        op.matrices_mut()[0][pinned].placement = Some(Pinned);
        table.add(name, op);
    }
    table.coverage = USUAL;
    table.add_program("homes-pinned", hybrid(&[Pinned], [[Some(Pinned); 2], [None, Some(Device)]]));
    table.add_program("homes-cpu", hybrid(&[Mapped, Cpu], [[None, Some(Cpu)], [None, Some(Mapped)]]));
    table.add_program("homes-streams", streams(&[Pinned, Cpu, Device]));
    table.coverage = Coverage { few: true, ..USUAL };
    table.add_program("homes-few", hybrid(&[Pinned], [[Some(Cpu), Some(Mapped)], [Some(Pinned); 2]]));
    table.add_program("homes-few-resident", hybrid(&[Device], [[None, Some(Device)], [None; 2]]));
    table.add_program("homes-few-streams-pinned", streams(&[Pinned]));
    table.add_program("homes-few-streams-mapped", streams(&[Mapped]));
}
