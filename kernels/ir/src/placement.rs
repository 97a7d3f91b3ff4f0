//! Weight placement: where a matrix lies, and what follows from that for its op.

use crate::{Matrix, Mlp, Moe, Op};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Placement {
    Device,
    /// Host memory that a GPU reads directly.
    Pinned,
    /// Ordinary host memory. The CPU computes with it.
    Cpu,
    /// Its file, of which the system keeps in memory what it can. The CPU computes with it.
    Mapped,
}

impl Placement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Cpu => "cpu",
            Self::Mapped => "mmap",
        }
    }

    pub fn needs_cpu(self) -> bool {
        matches!(self, Self::Cpu | Self::Mapped)
    }
}

impl Mlp {
    pub fn matrices_mut(&mut self) -> [&mut Matrix; 3] {
        [&mut self.gate, &mut self.up, &mut self.down]
    }
}

impl Moe {
    /// A layer's routed experts all lie where the first does. With `None`, the strategy decides.
    pub fn placement(&self) -> Option<Placement> {
        self.experts.first().and_then(|mlp| mlp.gate.placement)
    }
}

impl Op {
    /// The table that it reads a few rows of, by token ids alone.
    pub fn table(&self) -> Option<&Matrix> {
        match self {
            Self::Embed(op) => Some(&op.table),
            Self::Ngram(op) => Some(&op.table),
            _ => None,
        }
    }

    /// Every matrix but those of routed experts.
    pub fn own_matrices(&self) -> Vec<&Matrix> {
        self.table().map_or_else(|| self.dense_matrices(), |table| vec![table])
    }

    /// Its own matrices, and those of its routed experts.
    pub fn matrices_mut(&mut self) -> [Vec<&mut Matrix>; 2] {
        let own = match self {
            Self::Embed(op) => vec![&mut op.table],
            Self::Ngram(op) => vec![&mut op.table],
            Self::Linear(op) => op.weights.iter_mut().collect(),
            Self::Ffn(op) => op.mlp.matrices_mut().into(),
            Self::Moe(Moe { router, shared, experts, .. }) => {
                let shared = shared.iter_mut().flat_map(|it| it.mlp.matrices_mut().into_iter().chain([&mut it.gate]));
                return [shared.chain([router]).collect(), experts.iter_mut().flat_map(Mlp::matrices_mut).collect()];
            }
            Self::Sample(op) => vec![&mut op.head],
            Self::HyperPre(op) => vec![&mut op.down, &mut op.up],
            Self::HyperLinear(op) => vec![&mut op.weights],
            Self::Norm(_) | Self::Attention(_) | Self::GatedDelta(_) | Self::TokenShift(_) => vec![],
            Self::HyperPost(_) | Self::NgramGate(_) => vec![],
        };
        [own, Vec::new()]
    }

    /// Whether a GPU leaves all of it to the CPU, because it cannot reach one of the op's own matrices.
    pub fn needs_cpu(&self) -> bool {
        self.own_matrices().iter().any(|matrix| matrix.placement.is_some_and(Placement::needs_cpu))
    }
}
