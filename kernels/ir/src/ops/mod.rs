//! The ops that a model is written in, one to a file. Each acts on every row (token) of a batch.
//!
//! With hyper-connections, the hidden state is several residual streams, laid end to end in one f32 buffer. A stream
//! norm is an RMSNorm of each stream on its own, with a weight that covers all streams.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Format, KernelKey, Matrix, Noise, Operator, Placement, Result, Shape, WeightClass, ensure};

/// A small weight, held in f32 whatever the checkpoint stores.
pub type Vector = Arc<[f32]>;

macro_rules! register {
    ($($module:ident::$name:ident,)*) => {
        $(mod $module;)*
        $(pub use self::$module::*;)*

        #[derive(Debug, Clone)]
        #[expect(clippy::large_enum_variant, reason = "a program has a few hundred ops, written as literals")]
        pub enum Op {
            $($name($name),)*
        }

        /// Evaluates an expression on the struct inside an [`Op`]. A back end casts it to a trait of its own, so that
        /// it does not compile until every op has a kernel. `Op` must be in scope.
        #[macro_export]
        macro_rules! dispatch {
            ($op:expr, |$inner:ident| $body:expr) => {
                match $op {
                    $(Op::$name($inner) => $body,)*
                }
            };
        }

        impl Op {
            /// The [examples](Operator::examples) of every op.
            pub fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
                let mut all = Vec::new();
                $(all.extend($name::examples(noise, format).into_iter().map(|(case, op)| (case, Self::$name(op))));)*
                all
            }
        }
    };
}

register! {
    attention::Attention,
    cast::Cast,
    embed::Embed,
    ffn::Ffn,
    gated_delta::GatedDelta,
    gelu::Gelu,
    head_linear::HeadLinear,
    hyper_linear::HyperLinear,
    hyper_post::HyperPost,
    hyper_pre::HyperPre,
    image_embed::ImageEmbed,
    latent_attention::LatentAttention,
    layer_norm::LayerNorm,
    linear::Linear,
    mamba2::Mamba2,
    moe::Moe,
    ngram::Ngram,
    ngram_gate::NgramGate,
    norm::Norm,
    patch_pool::PatchPool,
    post_norm::PostNorm,
    sample::Sample,
    token_indexer::TokenIndexer,
    token_shift::TokenShift,
}

impl Deref for Op {
    type Target = dyn Operator;

    fn deref(&self) -> &Self::Target {
        dispatch!(self, |op| op)
    }
}

impl DerefMut for Op {
    fn deref_mut(&mut self) -> &mut Self::Target {
        dispatch!(self, |op| op)
    }
}

impl Op {
    /// Whether it keeps something in state slots.
    pub fn is_recurrent(&self) -> bool {
        self.state().is_some()
    }

    /// Names the kernel that runs this op. An MoE layer's is named by its routed experts alone.
    pub fn key(&self) -> KernelKey {
        let matrices = self.routed_experts().first().map_or_else(|| self.own_matrices(), Vec::from_iter);
        let mut formats: Vec<&str> = matrices.iter().map(|matrix| matrix.format.name()).collect();
        formats.sort_unstable();
        formats.dedup();
        KernelKey { op: self.name(), format: if formats.is_empty() { "f32".into() } else { formats.join("+") } }
    }

    pub fn shape(&self) -> Shape {
        let matrices = self.own_matrices().into_iter().chain(self.routed_experts().iter().take(1).flatten());
        Shape {
            name: self.name(),
            operands: self.operands().iter().map(|operand| (operand.access, operand.buffer)).collect(),
            matrices: matrices.map(|matrix| (matrix.format, [matrix.rows, matrix.cols], matrix.placement)).collect(),
            specialization: self.specialization(),
        }
    }

    /// The MLPs that an expert cache may hold.
    pub fn routed_experts(&self) -> &[Mlp] {
        if let Self::Moe(moe) = self { &moe.experts } else { &[] }
    }

    fn matrices_where(&self, wanted: impl Fn(WeightClass) -> bool) -> Vec<&Matrix> {
        let own = self.classed_matrices().take_while(|&(class, _)| class != WeightClass::RoutedExperts);
        own.filter(|&(class, _)| wanted(class)).map(|(_, matrix)| matrix).collect()
    }

    /// Every matrix but those of routed experts.
    pub fn own_matrices(&self) -> Vec<&Matrix> {
        self.matrices_where(|_| true)
    }

    /// Every matrix but those of routed experts and an n-gram table.
    pub fn dense_matrices(&self) -> Vec<&Matrix> {
        self.matrices_where(|class| class != WeightClass::NgramTable)
    }

    /// The table that it reads a few rows of, by token ids alone.
    pub fn table(&self) -> Option<&Matrix> {
        self.matrices_where(WeightClass::is_table).pop()
    }

    /// Its own matrices, and those of its routed experts.
    pub fn matrices_mut(&mut self) -> [Vec<&mut Matrix>; 2] {
        let mut lists = [Vec::new(), Vec::new()];
        for (class, matrix) in self.classed_matrices_mut() {
            lists[usize::from(class == WeightClass::RoutedExperts)].push(matrix);
        }
        lists
    }

    /// Whether a GPU leaves all of it to the CPU, because it cannot reach one of the op's own matrices.
    pub fn needs_cpu(&self) -> bool {
        self.own_matrices().iter().any(|matrix| matrix.placement.is_some_and(Placement::needs_cpu))
    }
}

fn expect_streams(norm: &Vector, streams: usize) -> Result<()> {
    ensure!(streams > 0 && norm.len().is_multiple_of(streams), "{} values are not {streams} streams", norm.len());
    Ok(())
}
