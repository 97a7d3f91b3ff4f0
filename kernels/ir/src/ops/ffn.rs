//! The MLP, gated (SwiGLU) or not, as a dense FFN and as an expert.

use std::iter::Chain;
use std::{array, option};

use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Setting, Vector, WeightClass, ensure};

/// How an [`Mlp`] joins its gate g and its up value u.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Activation {
    /// `u · g · sigmoid(g)`
    #[default]
    Silu,
    /// `(u + 1) · g · sigmoid(alpha · g)`, after g is capped at `limit` and u is clamped to `±limit`.
    Clamped { alpha: f32, limit: f32 },
    /// `u · gelu(g)`, in GELU's tanh approximation.
    GeluTanh,
    /// `max(u, 0)²`, for an MLP without a gate.
    SquaredRelu,
}

impl Activation {
    /// The a and b with which the tanh approximation of `gelu(g)` is `g · sigmoid(g · (a + b g²))`.
    pub const GELU_TERMS: [f32; 2] = [1.595_769_2, 0.071_354_814];

    fn constants(self) -> Vec<f32> {
        match self {
            Self::Silu | Self::SquaredRelu => Vec::new(),
            Self::GeluTanh => Self::GELU_TERMS.into(),
            Self::Clamped { alpha, limit } => vec![alpha, limit],
        }
    }
}

/// The weights of `down(activation(gate x, up x))`. The three may differ in format.
#[derive(Debug, Clone)]
pub struct Mlp {
    /// Without one, the MLP has no biases, and its activation is [`Activation::SquaredRelu`].
    pub gate: Option<Matrix>,
    pub up: Matrix,
    pub down: Matrix,
    /// Added to the outputs of `gate`, `up` and `down`.
    pub biases: Option<[Vector; 3]>,
    pub activation: Activation,
}

impl Mlp {
    /// With SiLU and no biases.
    pub fn new(gate: Matrix, up: Matrix, down: Matrix) -> Self {
        Self { gate: Some(gate), up, down, biases: None, activation: Activation::Silu }
    }

    pub fn ungated(up: Matrix, down: Matrix) -> Self {
        Self { gate: None, up, down, biases: None, activation: Activation::SquaredRelu }
    }

    /// The matrix that is activated, which is `up` if there is no gate, and then `up` and `down`. Iterating over the MLP
    /// gives each matrix once.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [self.gate.as_ref().unwrap_or(&self.up), &self.up, &self.down]
    }

    /// Packed bytes, without block scales.
    pub fn bytes(&self) -> usize {
        self.into_iter().map(|matrix| matrix.data.len()).sum()
    }

    /// Where each of [`Self::matrices`] starts when an expert is one run of bytes, and that run's length. It is whole
    /// pages, which is what can be pinned.
    pub fn packed_layout(&self) -> ([usize; 3], usize) {
        let [gate, up, down] = self.matrices().map(|matrix| matrix.data.len().next_multiple_of(256));
        let gate = if self.gate.is_some() { gate } else { 0 };
        ([0, gate, gate + up], (gate + up + down).next_multiple_of(4096))
    }

    pub(super) fn check(&self) -> Result<()> {
        let ([gate, up, down], biases) = (self.matrices(), &self.biases);
        let is_ungated = self.activation == Activation::SquaredRelu;
        ensure!(self.gate.is_none() == is_ungated, "exactly the MLPs without a gate have a squared ReLU");
        ensure!(!is_ungated || biases.is_none(), "an MLP without a gate has no biases");
        ensure!((gate.rows, gate.cols) == (up.rows, up.cols), "gate and up must have one shape");
        let rows = [gate.rows, up.rows, down.rows];
        ensure!(
            biases.iter().all(|all| all.each_ref().map(|bias| bias.len()) == rows),
            "biases must have {rows:?} values"
        );
        ensure!(down.cols == up.rows, "down takes {} inputs, but up gives {}", down.cols, up.rows);
        Ok(())
    }

    /// What chooses a path through its kernels, besides its matrices.
    pub(super) fn specialization(&self) -> Vec<usize> {
        let constants = self.activation.constants().into_iter().map(|constant| constant.to_bits() as usize);
        constants.chain([self.biases.is_some().into(), self.gate.is_some().into()]).collect()
    }

    pub(super) fn setting(&self) -> Setting {
        Setting::list("an activation's constants", self.activation.constants())
    }

    /// Replaces its matrices by copies in memory.
    pub(super) fn read_in(&mut self) -> Result<()> {
        self.into_iter().try_for_each(|matrix| matrix.keep_rows(matrix.rows))
    }
}

impl<'a> IntoIterator for &'a Mlp {
    type Item = &'a Matrix;
    type IntoIter = Chain<option::Iter<'a, Matrix>, array::IntoIter<&'a Matrix, 2>>;

    fn into_iter(self) -> Self::IntoIter {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

impl<'a> IntoIterator for &'a mut Mlp {
    type Item = &'a mut Matrix;
    type IntoIter = Chain<option::IterMut<'a, Matrix>, array::IntoIter<&'a mut Matrix, 2>>;

    fn into_iter(self) -> Self::IntoIter {
        self.gate.iter_mut().chain([&mut self.up, &mut self.down])
    }
}

/// A dense feed-forward network (FFN): `out += scale · mlp(input)`, from a bf16 buffer to an f32 one.
#[derive(Debug, Clone)]
pub struct Ffn {
    pub input: Buf,
    pub mlp: Mlp,
    pub scale: f32,
    pub out: Buf,
}

impl Operator for Ffn {
    fn name(&self) -> &'static str {
        "feed"
    }

    fn check(&self) -> Result<()> {
        self.mlp.check()
    }

    operands! { |op|
        input: Read, Bf16, op.mlp.up.cols;
        out: Accumulate, F32, op.mlp.down.rows;
    }

    matrices!(|mlp| WeightClass::FeedForward.of(mlp));

    fn vectors(&self) -> Vec<&Vector> {
        self.mlp.biases.iter().flatten().collect()
    }

    fn specialization(&self) -> Vec<usize> {
        self.mlp.specialization()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::residual_scale(self.scale), self.mlp.setting()]
    }

    fn tolerance(&self) -> f64 {
        // Three matrices, the hidden activations and the output are rounded.
        1.2e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        self.mlp.read_in()
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        let width = format.block_cols().max(128);
        vec![("cell", Self { input: Buf::UNSET, mlp: noise.mlp(format, width, width), scale: 0.3, out: Buf::UNSET })]
    }
}

impl Noise {
    pub fn mlp(&mut self, format: Format, hidden: usize, inner: usize) -> Mlp {
        self.mlps(1, [format; 3], hidden, inner).remove(0)
    }

    pub fn mlps(&mut self, count: usize, [gate, up, down]: [Format; 3], hidden: usize, inner: usize) -> Vec<Mlp> {
        let [gates, ups, downs] = [(gate, inner, hidden), (up, inner, hidden), (down, hidden, inner)]
            .map(|(format, rows, cols)| self.matrices(count, format, rows, cols).into_iter());
        gates.zip(ups).zip(downs).map(|((gate, up), down)| Mlp::new(gate, up, down)).collect()
    }

    pub fn biased(&mut self, mlp: Mlp, activation: Activation) -> Mlp {
        Mlp { biases: Some(mlp.matrices().map(|matrix| self.vector(matrix.rows, 0.0, 0.5))), activation, ..mlp }
    }
}
