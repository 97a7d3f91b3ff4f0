//! A program's weights, summed by what they are for and how they are packed.

use std::collections::BTreeMap;

use serde::Serialize;
use spillway_ir::{Format, Matrix, Op, Program, WeightClass};

/// The weights of one class in one format.
#[derive(Debug, Serialize)]
pub struct Tensors {
    pub class: &'static str,
    pub format: &'static str,
    pub parameters: u64,
    /// In memory, with their scales.
    pub bytes: u64,
}

#[derive(Default)]
struct Sums(BTreeMap<(WeightClass, Format), (usize, usize)>);

impl Sums {
    fn add(&mut self, class: WeightClass, format: Format, parameters: usize, bytes: usize) {
        let sum = self.0.entry((class, format)).or_default();
        *sum = (sum.0 + parameters, sum.1 + bytes);
    }

    fn matrix(&mut self, class: WeightClass, matrix: &Matrix) {
        self.add(class, matrix.format, matrix.rows * matrix.cols, matrix.data.len() + size_of_val(&*matrix.scales));
    }
}

/// Whether the head is the embedding.
pub fn is_tied(program: &Program) -> bool {
    matches!(&program.ops[..], [Op::Embed(first), .., Op::Sample(last)] if first.table == last.head)
}

/// A tied head is counted once, as the embedding.
pub fn tensors(program: &Program) -> Vec<Tensors> {
    let mut sums = Sums::default();
    let head = program.draft_head();
    for (index, op) in program.ops.iter().enumerate() {
        if head.contains(&index) {
            // Its embedding is the model's, unless it is stored apart.
            let own = op.classed_matrices().filter(|&(_, matrix)| Some(matrix) != program.ops[0].table());
            own.for_each(|(_, matrix)| sums.matrix(WeightClass::DraftHead, matrix));
            continue;
        }
        // Projections stand on either side of their op.
        let neighbours = program.ops[index.saturating_sub(1)..].iter().take(3).filter(|_| matches!(op, Op::Linear(_)));
        let projection = neighbours.filter_map(|op| op.projection_class()).next();
        for (class, matrix) in op.classed_matrices() {
            if class != WeightClass::LmHead || !is_tied(program) {
                sums.matrix(projection.unwrap_or(class), matrix);
            }
        }
        for vector in op.vectors() {
            sums.add(WeightClass::Vectors, Format::F32, vector.len(), 4 * vector.len());
        }
    }
    let line = |((class, format), (parameters, bytes)): ((WeightClass, Format), (usize, usize))| Tensors {
        class: class.name(),
        format: format.name(),
        parameters: parameters as u64,
        bytes: bytes as u64,
    };
    sums.0.into_iter().map(line).collect()
}
