//! QK norm and RoPE, on the heads in the rows of an attention op's input.

use spillway_ir::{Attention, Vector};

use crate::math::rms_norm;

/// Writes a position's cosines, then its sines.
#[inline(always)]
pub fn cos_sin_at(op: &Attention, position: usize, cos_sin: &mut [f32]) {
    for (pair, frequency) in op.rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        (cos_sin[pair], cos_sin[op.rope.frequencies.len() + pair]) = (cos * op.rope.scale, sin * op.rope.scale);
    }
}

#[inline(always)]
pub fn apply_rope(cos_sin: &[f32], head: &mut [f32]) {
    let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
    let (low, high) = head.split_at_mut(cos.len());
    for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
        (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
    }
}

pub struct Heads<'a> {
    pub op: &'a Attention,
    pub input: &'a [f32],
    /// For each row, as [`cos_sin_at`] writes them.
    pub cos_sin: &'a [f32],
}

impl Heads<'_> {
    /// A value head, or the gates of an output head.
    #[inline(always)]
    pub fn plain(&self, row: usize, start: usize) -> &[f32] {
        &self.input[row * self.op.input_width() + start..][..self.op.kv.value_dim]
    }

    /// The head is as wide as `out`. `norm` is a weight and an epsilon.
    #[inline(always)]
    pub fn rotated(&self, row: usize, start: usize, norm: Option<(&Vector, f32)>, out: &mut [f32]) {
        out.copy_from_slice(&self.input[row * self.op.input_width() + start..][..out.len()]);
        if let Some((weight, eps)) = norm {
            rms_norm(out, weight, eps);
        }
        let len = 2 * self.op.rope.frequencies.len();
        apply_rope(&self.cos_sin[row * len..][..len], out);
    }
}
