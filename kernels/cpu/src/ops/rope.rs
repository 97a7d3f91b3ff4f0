//! QK norm and RoPE, on the heads in the rows of an attention op's input.

use spillway_ir::{Attention, PairedRope, QkNorm, Rope, Vector};

use crate::math::{rms_factor, rms_norm, scale, weigh};

/// Writes a position's cosines, then its sines.
#[inline(always)]
pub fn cos_sin_at(op: &Attention, axes: [usize; 3], cos_sin: &mut [f32]) {
    for (pair, frequency) in op.rope.frequencies.iter().enumerate() {
        let (sin, cos) = (op.images.position(pair, axes) as f32 * frequency).sin_cos();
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

/// A position's cosine and sine for each pair.
pub fn cos_sin_of(rope: &Rope, position: usize) -> Vec<[f32; 2]> {
    let angles = rope.frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
    angles.map(|(sin, cos)| [cos * rope.scale, sin * rope.scale]).collect()
}

pub fn apply_paired_rope(rope: &PairedRope, cos_sin: &[[f32; 2]], head: &mut [f32]) {
    for (index, [cos, sin]) in cos_sin.iter().enumerate() {
        let [low, high] = rope.pair(index);
        (head[low], head[high]) = (head[low] * cos - head[high] * sin, head[high] * cos + head[low] * sin);
    }
}

pub struct Heads<'a> {
    pub op: &'a Attention,
    pub input: &'a [f32],
    /// For each row, as [`cos_sin_at`] writes them.
    pub cos_sin: &'a [f32],
}

impl Heads<'_> {
    #[inline(always)]
    fn columns(&self, row: usize, start: usize, len: usize) -> &[f32] {
        &self.input[row * self.op.input_width() + start..][..len]
    }

    #[inline(always)]
    pub fn gates(&self, row: usize, head: usize) -> Option<&[f32]> {
        self.op.gate_start(head).map(|start| self.columns(row, start, self.op.kv.value_dim))
    }

    #[inline(always)]
    pub fn query(&self, row: usize, head: usize, out: &mut [f32]) {
        self.prepared(row, [0, head * self.op.query_stride()], |norm| &norm.query, out);
    }

    #[inline(always)]
    pub fn key(&self, row: usize, head: usize, out: &mut [f32]) {
        self.prepared(row, [self.op.query_width(), head * self.op.kv.key_dim], |norm| &norm.key, out);
    }

    #[inline(always)]
    pub fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(self.columns(row, self.op.value_start() + head * out.len(), out.len()));
        if let Some(norm) = self.op.qk_norm.as_ref().filter(|norm| norm.values) {
            scale(out, rms_factor(out, norm.eps));
        }
    }

    /// The head that lies `offset` after the `first` of its kind, with the op's own norm and RoPE.
    #[inline(always)]
    fn prepared(&self, row: usize, [first, offset]: [usize; 2], weight: fn(&QkNorm) -> &Vector, out: &mut [f32]) {
        match &self.op.qk_norm {
            Some(norm) if norm.across_heads => {
                let all = self.columns(row, first, weight(norm).len());
                out.copy_from_slice(&all[offset..][..out.len()]);
                weigh(out, rms_factor(all, norm.eps), &weight(norm)[offset..]);
                self.turn(row, out);
            }
            norm => self.rotated(row, first + offset, norm.as_ref().map(|norm| (weight(norm), norm.eps)), out),
        }
    }

    /// The head is as wide as `out`. `norm` is a weight and an epsilon.
    #[inline(always)]
    pub fn rotated(&self, row: usize, start: usize, norm: Option<(&Vector, f32)>, out: &mut [f32]) {
        out.copy_from_slice(self.columns(row, start, out.len()));
        if let Some((weight, eps)) = norm {
            rms_norm(out, weight, eps);
        }
        self.turn(row, out);
    }

    #[inline(always)]
    fn turn(&self, row: usize, head: &mut [f32]) {
        let len = 2 * self.op.rope.frequencies.len();
        apply_rope(&self.cos_sin[row * len..][..len], head);
    }
}
