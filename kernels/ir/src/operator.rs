//! The trait by which an op describes itself.
//!
//! Whatever handles ops in general reads only this: the checks, buffer assignment, the memory planner, the stage split,
//! shared memory, `inspect`, the self-test, the autotuner and the parity suite.

use crate::{Buf, Buffer, CacheSpec, Format, Matrix, Noise, Placement, Result, Vector};

/// All but the arithmetic of an op. [`Op`](crate::Op) dereferences to it.
pub trait Operator {
    /// The second part of its kernels' names, as in `cuda.linear.bf16.tensor`.
    fn name(&self) -> &'static str;

    /// Checks its shapes against each other. Methods that work out sizes may rely on that.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The buffers that it reads and writes, which must all differ. `operands!` writes this method and the next.
    fn operands(&self) -> Vec<Operand>;

    fn buffers_mut(&mut self) -> Vec<&mut Buf>;

    /// Its matrices, with those of routed experts last. `matrices!` writes this method and the next.
    fn classed_matrices(&self) -> Classed<'_, &Matrix> {
        Box::new(std::iter::empty())
    }

    fn classed_matrices_mut(&mut self) -> Classed<'_, &mut Matrix> {
        Box::new(std::iter::empty())
    }

    /// Its small trained weights.
    fn vectors(&self) -> Vec<&Vector> {
        Vec::new()
    }

    /// The class of the linear ops on either side of it, if they are its projections.
    fn projection_class(&self) -> Option<WeightClass> {
        None
    }

    /// Its parts of the paged KV cache.
    fn caches(&self) -> Vec<CacheSpec> {
        Vec::new()
    }

    /// The bytes of its caches that a decode step reads for each token of context.
    fn cache_read_bytes(&self) -> usize {
        self.caches().iter().map(|cache| cache.entry_bytes() / cache.tokens_per_entry).sum()
    }

    /// Its part of every state slot.
    fn state(&self) -> Option<State> {
        None
    }

    /// The sizes and switches that choose a path through its kernels, besides those of its operands and matrices.
    fn specialization(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The numbers that it takes from a model's configuration, which a conversion must keep.
    fn settings(&self) -> Vec<Setting> {
        Vec::new()
    }

    /// The relative error that a row of its output may have against the reference.
    ///
    /// Rounding to bf16 moves a value by at most 0.39%, and a row of them by about 0.17%. A tolerance is about three
    /// times what the roundings that a back end may make add up to.
    fn tolerance(&self) -> f64;

    /// Cuts a model's op down for the self-test: to its real columns and head shapes, but few rows and experts. `scale`
    /// multiplies those that are kept.
    fn shrink(&mut self, _scale: usize) -> Result<()> {
        Ok(())
    }

    /// Cuts away what would only make the autotuner slow.
    fn shrink_for_timing(&mut self) -> Result<()> {
        Ok(())
    }

    /// Small seeded instances for the parity suite, each with the name of its case. The suite asks an op with matrices
    /// for every format.
    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)>
    where
        Self: Sized;
}

/// What an op does with a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    Read,
    Write,
    /// Adds to what is there.
    Accumulate,
    /// Reads it, and leaves zeros.
    Drain,
}

impl Access {
    /// Whether the result depends on what the buffer held.
    pub fn reads(self) -> bool {
        self != Self::Write
    }

    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// One of an op's buffers, with the width and precision that it must have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Operand {
    pub buf: Buf,
    pub access: Access,
    pub buffer: Buffer,
}

/// Lists an op's operands as `field: access, precision, width;`. A field is a [`Buf`] or an `Option` of one.
macro_rules! operands {
    (|$op:ident| $($field:ident: $access:expr, $precision:expr, $width:expr;)+) => {
        fn operands(&self) -> Vec<$crate::Operand> {
            #[allow(unused_imports)]
            use $crate::{Access::*, Precision::*};
            let $op = self;
            let operands = [$(Option::<$crate::Buf>::from($op.$field).map(|buf| $crate::Operand {
                buf,
                access: $access,
                buffer: $crate::Buffer { width: $width, precision: $precision },
            })),+];
            operands.into_iter().flatten().collect()
        }

        fn buffers_mut(&mut self) -> Vec<&mut $crate::Buf> {
            [$(Option::<&mut $crate::Buf>::from(&mut self.$field)),+].into_iter().flatten().collect()
        }
    };
}
pub(crate) use operands;

/// Lists an op's matrices with their classes, by an expression over some of its fields that serves `&` and `&mut`
/// alike.
macro_rules! matrices {
    (|$($field:ident),+| $list:expr) => {
        fn classed_matrices(&self) -> $crate::Classed<'_, &$crate::Matrix> {
            let Self { $($field,)+ .. } = self;
            Box::new($list)
        }

        fn classed_matrices_mut(&mut self) -> $crate::Classed<'_, &mut $crate::Matrix> {
            let Self { $($field,)+ .. } = self;
            Box::new($list)
        }
    };
}
pub(crate) use matrices;

/// Matrices, each with its class.
pub type Classed<'a, M> = Box<dyn Iterator<Item = (WeightClass, M)> + 'a>;

/// What a weight is for, in the order in which `inspect` lists them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightClass {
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
    LmHead,
    DraftHead,
    Vectors,
}

impl WeightClass {
    pub fn name(self) -> &'static str {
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
            Self::LmHead => "head",
            Self::DraftHead => "draft head",
            Self::Vectors => "norms and biases",
        }
    }

    /// Whether only a few of its rows are read, by token ids alone.
    pub fn is_table(self) -> bool {
        matches!(self, Self::Embedding | Self::NgramTable)
    }

    /// Pairs each matrix with this class.
    pub(crate) fn of<M>(self, matrices: impl IntoIterator<Item = M>) -> impl Iterator<Item = (Self, M)> {
        matrices.into_iter().map(move |matrix| (self, matrix))
    }
}

/// What an op keeps in a sequence's state slot, counted in f32 values. A back end lays it out as it likes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Values that every token reads and updates.
    Recurrent(usize),
    /// A row for each of the latest tokens.
    History { depth: usize, width: usize },
    /// A row that all ops with such a state share.
    Shared(usize),
}

impl State {
    /// The values that are the op's alone.
    pub fn own_len(self) -> usize {
        match self {
            Self::Recurrent(len) => len,
            Self::History { depth, width } => depth * width,
            Self::Shared(_) => 0,
        }
    }
}

/// Equal for ops that take the same paths through a kernel.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    pub(crate) name: &'static str,
    pub(crate) operands: Vec<(Access, Buffer)>,
    pub(crate) matrices: Vec<(Format, [usize; 2], Option<Placement>)>,
    pub(crate) specialization: Vec<usize>,
}

/// Some numbers of a configuration, under the name that an error message gives them.
#[derive(Debug, Clone, PartialEq)]
pub struct Setting {
    pub name: &'static str,
    pub values: Vec<f64>,
}

impl Setting {
    pub(crate) fn list<T: Into<f64>>(name: &'static str, values: impl IntoIterator<Item = T>) -> Self {
        Self { name, values: values.into_iter().map(Into::into).collect() }
    }

    pub(crate) fn number(name: &'static str, value: impl Into<f64>) -> Self {
        Self::list(name, [value])
    }

    pub(crate) fn size(name: &'static str, value: usize) -> Self {
        Self::number(name, value as f64)
    }

    pub(crate) fn eps(value: f32) -> Self {
        Self::number("a norm's epsilon", value)
    }

    pub(crate) fn residual_scale(value: f32) -> Self {
        Self::number("the residual scale", value)
    }
}
