//! Gated DeltaNet, a linear attention with recurrent state.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Setting, State, Vector, WeightClass, ensure};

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
}

impl Operator for GatedDelta {
    fn name(&self) -> &'static str {
        "gated-delta"
    }

    fn check(&self) -> Result<()> {
        let Self { key_heads, value_heads, .. } = *self;
        ensure!(key_heads > 0 && value_heads % key_heads == 0, "{value_heads} heads cannot share {key_heads} keys");
        ensure!(self.key_dim > 0 && self.taps > 0, "keys and the convolution cannot be empty");
        let found = [self.conv.len(), self.decay.len(), self.dt_bias.len(), self.norm.len()];
        let wanted = [self.channels() * self.taps, value_heads, value_heads, self.value_dim];
        ensure!(found == wanted, "conv, decay, dt_bias and norm have {found:?} values, not {wanted:?}");
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.input_width();
        out: Write, Bf16, op.value_width();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.conv, &self.decay, &self.dt_bias, &self.norm]
    }

    fn projection_class(&self) -> Option<WeightClass> {
        Some(WeightClass::LinearAttention)
    }

    fn state(&self) -> Option<State> {
        // The convolution's past inputs, and each head's S.
        Some(State::Recurrent((self.taps - 1) * self.channels() + self.value_width() * self.key_dim))
    }

    fn specialization(&self) -> Vec<usize> {
        let Self { key_heads, value_heads, key_dim, value_dim, taps, interleaved, sigmoid_gate, .. } = *self;
        vec![key_heads, value_heads, key_dim, value_dim, taps, interleaved.into(), sigmoid_gate.into()]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::size("the number of linear key heads", self.key_heads),
            Setting::number("the sigmoid output gate", self.sigmoid_gate),
            Setting::eps(self.eps),
        ]
    }

    fn tolerance(&self) -> f64 {
        // Queries, keys, values and the output are rounded.
        1.5e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // A head that forgets at once gives q·k times v, normalized. On noise q·k is sometimes next to nothing, and a
        // trained model's small eps then lets the rounding of a right q or k decide the whole head.
        let Self { input, key_heads, value_heads, key_dim, value_dim, interleaved, sigmoid_gate, taps, out, .. } =
            *self;
        let seeded = Noise::new(2).gated_delta([key_heads, value_heads, key_dim, value_dim], taps);
        *self = Self { input, interleaved, sigmoid_gate, out, ..seeded };
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![("dim16", noise.gated_delta([2, 4, 16, 16], 4)), ("odd", noise.gated_delta([2, 6, 24, 20], 3))]
    }
}

impl Noise {
    pub fn gated_delta(&mut self, [key_heads, value_heads, key_dim, value_dim]: [usize; 4], taps: usize) -> GatedDelta {
        let channels = 2 * key_heads * key_dim + value_heads * value_dim;
        GatedDelta {
            input: Buf::UNSET,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            interleaved: false,
            sigmoid_gate: false,
            taps,
            conv: self.vector(channels * taps, 0.0, 0.6),
            // Heads that remember hundreds of tokens, a few, and hardly one.
            decay: [-0.004, -0.2, -12.0, -0.03].into_iter().cycle().take(value_heads).collect(),
            dt_bias: self.vector(value_heads, 0.0, 1.0),
            norm: self.vector(value_dim, 1.0, 0.2),
            eps: 1e-4,
            out: Buf::UNSET,
        }
    }
}
