//! Mamba2, a selective state space model (SSM) with recurrent state.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Setting, State, Vector, WeightClass, ensure};

/// A Mamba2 mixer between its projections, from an f32 buffer to a bf16 one.
///
/// A row of `input` is `z | x | B | C | dt`. `x | B | C` pass a causal depthwise convolution and SiLU. Runs of heads share
/// one group's B and C. With `Δ = softplus(dt + dt_bias)`, a head's f32 state becomes `S = exp(decay · Δ) S + Δ x Bᵀ`, and
/// `y = S C + skip · x`. The result is `rms_norm(y · silu(z)) · norm`, with each group's heads normalized together.
#[derive(Debug, Clone)]
pub struct Mamba2 {
    pub input: Buf,
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    /// The size of a group's B, and of its C.
    pub state_dim: usize,
    pub taps: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub conv: Vector,
    pub conv_bias: Vector,
    /// `−exp(A_log)` for each head.
    pub decay: Vector,
    pub dt_bias: Vector,
    /// `D` for each head.
    pub skip: Vector,
    pub norm: Vector,
    pub eps: f32,
    pub out: Buf,
}

impl Mamba2 {
    /// That of z, of x and of the result.
    pub fn width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The width of `x | B | C`.
    pub fn channels(&self) -> usize {
        self.width() + 2 * self.groups * self.state_dim
    }

    pub fn input_width(&self) -> usize {
        self.width() + self.channels() + self.heads
    }

    /// Where a head's B and C start among the channels.
    pub fn group_starts(&self, head: usize) -> [usize; 2] {
        let group = head / (self.heads / self.groups);
        [group, self.groups + group].map(|index| self.width() + index * self.state_dim)
    }
}

impl Operator for Mamba2 {
    fn name(&self) -> &'static str {
        "mamba2"
    }

    fn check(&self) -> Result<()> {
        let Self { heads, groups, .. } = *self;
        ensure!(groups > 0 && heads % groups == 0, "{heads} heads cannot share {groups} groups");
        ensure!(self.state_dim > 0 && self.taps > 0, "the state and the convolution cannot be empty");
        let found = Vec::from_iter(self.vectors().iter().map(|vector| vector.len()));
        let wanted = [self.channels() * self.taps, self.channels(), heads, heads, heads, self.width()];
        ensure!(
            found == wanted,
            "conv, conv_bias, decay, dt_bias, skip and norm have {found:?} values, not {wanted:?}"
        );
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.input_width();
        out: Write, Bf16, op.width();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.conv, &self.conv_bias, &self.decay, &self.dt_bias, &self.skip, &self.norm]
    }

    fn projection_class(&self) -> Option<WeightClass> {
        Some(WeightClass::LinearAttention)
    }

    fn state(&self) -> Option<State> {
        // The convolution's past inputs, and each head's S.
        Some(State::Recurrent((self.taps - 1) * self.channels() + self.width() * self.state_dim))
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.heads, self.head_dim, self.groups, self.state_dim, self.taps]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::size("the number of Mamba groups", self.groups), Setting::eps(self.eps)]
    }

    fn tolerance(&self) -> f64 {
        // Only the output is rounded.
        5e-3
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // A trained norm may be so uneven that the rounding of one right value decides a whole row.
        let Self { input, heads, head_dim, groups, state_dim, taps, out, .. } = *self;
        *self = Self { input, out, ..Noise::new(2).mamba2([heads, head_dim, groups, state_dim], taps) };
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![("odd", noise.mamba2([6, 10, 2, 12], 3)), ("state32", noise.mamba2([2, 32, 1, 32], 2))]
    }
}

impl Noise {
    pub fn mamba2(&mut self, [heads, head_dim, groups, state_dim]: [usize; 4], taps: usize) -> Mamba2 {
        let channels = heads * head_dim + 2 * groups * state_dim;
        Mamba2 {
            input: Buf::UNSET,
            heads,
            head_dim,
            groups,
            state_dim,
            taps,
            conv: self.vector(channels * taps, 0.0, 0.6),
            conv_bias: self.vector(channels, 0.0, 0.3),
            // Heads that remember hundreds of tokens, a few, and hardly one.
            decay: [-0.004, -0.2, -12.0, -0.03].into_iter().cycle().take(heads).collect(),
            dt_bias: self.vector(heads, -1.0, 1.0),
            skip: self.vector(heads, 1.0, 0.5),
            norm: self.vector(heads * head_dim, 1.0, 0.2),
            eps: 1e-4,
            out: Buf::UNSET,
        }
    }
}
