//! Cuts a program's weights into the parts that are shared, and lays each part out.

use std::collections::HashMap;

use spillway_ir::{Blob, Matrix, Mlp, Op, Program};

use crate::Held;

pub const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A routed expert's. Those of a layer make a part.
    Expert,
    /// A lookup table, which is a part by itself.
    Table,
    /// All others together make one part.
    Dense,
}

#[derive(Default)]
pub struct Part<'a> {
    /// In order of their offsets.
    pub matrices: Vec<(usize, &'a Matrix)>,
    /// Whole pages.
    pub len: usize,
}

impl<'a> Part<'a> {
    fn add(&mut self, matrix: &'a Matrix) -> usize {
        let start =
            self.matrices.last().map_or(0, |(start, last)| start + last.data.len()).next_multiple_of(CACHE_LINE);
        self.matrices.push((start, matrix));
        self.len = (start + matrix.data.len()).next_multiple_of(PAGE);
        start
    }

    /// Each expert lies as in a GPU's slot, so that it is copied there in one piece.
    fn of_experts(experts: &'a [Mlp]) -> Self {
        let mut part = Self::default();
        for mlp in experts {
            let (starts, len) = mlp.packed_layout();
            part.matrices.extend(
                starts.map(|start| part.len + start).into_iter().zip(mlp.matrices()).skip(mlp.gate.is_none().into()),
            );
            part.len += len;
        }
        part
    }
}

#[derive(Default)]
pub struct Parts<'a> {
    pub list: Vec<Part<'a>>,
    /// The part with an op's routed experts, by the op's index.
    layers: HashMap<usize, usize>,
    /// The part and the offset of each other matrix. Several ops may use one.
    places: HashMap<&'a Blob, (usize, usize)>,
}

impl<'a> Parts<'a> {
    pub fn new(program: &'a Program, held: Held<'_>) -> Self {
        let mut parts = Self::default();
        for table in program.ops.iter().filter_map(Op::table).filter(|table| held(table, Kind::Table)) {
            parts.gather([table]);
        }
        parts.gather(program.ops.iter().flat_map(Op::dense_matrices).filter(|matrix| held(matrix, Kind::Dense)));
        for (index, op) in program.ops.iter().enumerate() {
            if let Op::Moe(moe) = op
                && moe.experts.first().is_some_and(|first| held(&first.up, Kind::Expert))
            {
                parts.layers.insert(index, parts.list.len());
                parts.list.push(Part::of_experts(&moe.experts));
            }
        }
        parts
    }

    /// Makes a part of those that have no place yet.
    fn gather(&mut self, matrices: impl IntoIterator<Item = &'a Matrix>) {
        let mut part = Part::default();
        for matrix in matrices {
            self.places.entry(&matrix.data).or_insert_with(|| (self.list.len(), part.add(matrix)));
        }
        self.list.extend((part.len > 0).then_some(part));
    }

    /// The program over `memory`, which holds each part.
    pub fn moved_to(&self, program: &Program, memory: &[Blob]) -> Program {
        let mut moved = program.clone();
        let place = |matrix: &mut Matrix, (part, start): (usize, usize)| {
            matrix.data = memory[part].slice(start..start + matrix.data.len()).expect("a part holds its matrices");
        };
        for (index, op) in moved.ops.iter_mut().enumerate() {
            let [own, routed] = op.matrices_mut();
            for matrix in own {
                self.places.get(&matrix.data).copied().into_iter().for_each(|at| place(matrix, at));
            }
            if let Some(&part) = self.layers.get(&index) {
                let starts = self.list[part].matrices.iter().map(|&(start, _)| (part, start));
                routed.into_iter().zip(starts).for_each(|(matrix, at)| place(matrix, at));
            }
        }
        moved
    }
}
