//! A program's weights, summed by what they are for and how they are packed.

use std::collections::BTreeMap;

use serde::Serialize;
use spillway_ir::{Format, Matrix, Mlp, Op, Program, Vector};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Embedding,
    NgramTable,
    NgramProjections,
    HyperConnections,
    Attention,
    LinearAttention,
    FeedForward,
    RoutedExperts,
    SharedExperts,
    Routers,
    Head,
    DraftHead,
    Vectors,
}

impl Class {
    fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::NgramTable => "n-gram table",
            Self::NgramProjections => "n-gram projections",
            Self::HyperConnections => "hyper-connections",
            Self::Attention => "attention",
            Self::LinearAttention => "linear attention",
            Self::FeedForward => "feed-forward",
            Self::RoutedExperts => "routed experts",
            Self::SharedExperts => "shared experts",
            Self::Routers => "routers",
            Self::Head => "head",
            Self::DraftHead => "draft head",
            Self::Vectors => "norms and biases",
        }
    }
}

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
struct Sums(BTreeMap<(Class, Format), (usize, usize)>);

impl Sums {
    fn add(&mut self, class: Class, format: Format, parameters: usize, bytes: usize) {
        let sum = self.0.entry((class, format)).or_default();
        *sum = (sum.0 + parameters, sum.1 + bytes);
    }

    fn matrix(&mut self, class: Class, matrix: &Matrix) {
        self.add(class, matrix.format, matrix.rows * matrix.cols, matrix.data.len() + size_of_val(&*matrix.scales));
    }

    fn vectors<'a>(&mut self, vectors: impl IntoIterator<Item = &'a Vector>) {
        vectors.into_iter().for_each(|vector| self.add(Class::Vectors, Format::F32, vector.len(), 4 * vector.len()));
    }

    fn mlp(&mut self, class: Class, mlp: &Mlp) {
        mlp.matrices().into_iter().for_each(|matrix| self.matrix(class, matrix));
        self.vectors(mlp.biases.iter().flatten());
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
        match op {
            _ if head.contains(&index) => {
                let routed = if let Op::Moe(op) = op { &op.experts[..] } else { &[] };
                let matrices = op.dense_matrices().into_iter().chain(routed.iter().flat_map(Mlp::matrices));
                // Its embedding is the model's, unless it is stored apart.
                let shared = program.ops[0].dense_matrices();
                matrices.filter(|matrix| !shared.contains(matrix)).for_each(|it| sums.matrix(Class::DraftHead, it));
            }
            Op::Embed(op) => sums.matrix(Class::Embedding, &op.table),
            Op::Norm(op) => sums.vectors([&op.weight]),
            Op::Linear(op) => {
                // Projections stand on either side of their mixer.
                let class = program.ops[index.saturating_sub(1)..].iter().take(3).find_map(|op| match op {
                    Op::GatedDelta(_) => Some(Class::LinearAttention),
                    Op::Ngram(_) => Some(Class::NgramProjections),
                    _ => None,
                });
                let class = class.unwrap_or(Class::Attention);
                op.weights.iter().for_each(|matrix| sums.matrix(class, matrix));
                sums.vectors(&op.bias);
            }
            Op::Ffn(op) => sums.mlp(Class::FeedForward, &op.mlp),
            Op::Attention(op) => {
                sums.vectors(op.qk_norm.iter().flat_map(|(q, k)| [q, k]).chain(&op.sinks));
                sums.vectors(op.indexer.iter().flat_map(|indexer| [&indexer.query_norm, &indexer.key_norm]));
            }
            Op::GatedDelta(op) => sums.vectors([&op.conv, &op.decay, &op.dt_bias, &op.norm]),
            Op::Moe(op) => {
                op.experts.iter().for_each(|mlp| sums.mlp(Class::RoutedExperts, mlp));
                sums.matrix(Class::Routers, &op.router);
                sums.vectors(&op.router_bias);
                if let Some(shared) = &op.shared {
                    sums.mlp(Class::SharedExperts, &shared.mlp);
                    sums.matrix(Class::Routers, &shared.gate);
                }
            }
            Op::HyperPre(op) => {
                [&op.down, &op.up].into_iter().for_each(|matrix| sums.matrix(Class::HyperConnections, matrix));
                sums.vectors([&op.norm].into_iter().chain(op.gates.as_ref().map(|(weights, _)| weights)));
            }
            Op::HyperLinear(op) => sums.matrix(Class::DraftHead, &op.weights),
            Op::Ngram(op) => sums.matrix(Class::NgramTable, &op.table),
            Op::NgramGate(op) => sums.vectors([&op.key_norm, &op.query_norm, &op.conv_norm, &op.conv]),
            Op::TokenShift(_) | Op::HyperPost(_) => {}
            Op::Sample(_) if is_tied(program) => {}
            Op::Sample(op) => sums.matrix(Class::Head, &op.head),
        }
    }
    let line = |((class, format), (parameters, bytes)): ((Class, Format), (usize, usize))| Tensors {
        class: class.name(),
        format: format.name(),
        parameters: parameters as u64,
        bytes: bytes as u64,
    };
    sums.0.into_iter().map(line).collect()
}
