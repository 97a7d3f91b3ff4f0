//! Gated DeltaNet, a linear attention with recurrent state.

use crate::{Buf, Precision, Program, Result, Vector, ensure};

/// A Gated DeltaNet mixer between its projections, from an f32 buffer to a bf16 one.
///
/// A row of `input` is `q | k | v | z | b | a`. `q | k | v` pass a causal depthwise convolution and SiLU. Heads of q
/// and k are divided by `sqrt(Σx² + 1e-6)`, and q by `sqrt(key_dim)`. Value head j reads key head
/// [`Self::key_head`]. With `β = sigmoid(b)` and `g = decay · softplus(a + dt_bias)`, the f32 state
/// becomes `S = exp(g) S`, then `S += k (β (v − Sᵀk))ᵀ`. The result is `rms_norm(Sᵀq) · norm · silu(z)`. Each such op
/// of a program has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct GatedDelta {
    pub input: Buf,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Value heads take the key heads in turn, as in GGUF files, instead of in runs.
    pub interleaved: bool,
    /// The result is multiplied by `sigmoid(z)` instead of `silu(z)`.
    pub sigmoid_gate: bool,
    pub taps: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub conv: Vector,
    /// `−exp(A_log)` for each value head.
    pub decay: Vector,
    pub dt_bias: Vector,
    pub norm: Vector,
    pub eps: f32,
    pub out: Buf,
}

impl GatedDelta {
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.interleaved { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }

    /// The width of `q | k | v`.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    pub fn input_width(&self) -> usize {
        self.channels() + self.value_width() + 2 * self.value_heads
    }

    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let Self { key_heads, value_heads, .. } = *self;
        ensure!(key_heads > 0 && value_heads % key_heads == 0, "{value_heads} heads cannot share {key_heads} keys");
        ensure!(self.key_dim > 0 && self.taps > 0, "keys and the convolution cannot be empty");
        let found = [self.conv.len(), self.decay.len(), self.dt_bias.len(), self.norm.len()];
        let wanted = [self.channels() * self.taps, value_heads, value_heads, self.value_dim];
        ensure!(found == wanted, "conv, decay, dt_bias and norm have {found:?} values, not {wanted:?}");
        program.expect(self.input, self.input_width(), Precision::F32)?;
        program.expect(self.out, self.value_width(), Precision::Bf16)
    }
}
