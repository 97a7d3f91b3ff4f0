//! The gate and convolution that add an n-gram embedding to the residual streams.

use super::expect_streams;
use crate::{Buf, Precision, Program, Result, Vector, ensure};

/// Adds an n-gram's value to the streams in `out`, as far as each one agrees with its key.
///
/// A row of `input` is a key for each stream and then one value v. With s the product of a stream's normalized key and
/// normalized self over `sqrt(width)`, it gets `G = sigmoid(sign(s) · sqrt(max(|s|, 1e-6))) · v`, and SiLU of a causal
/// depthwise convolution over the stream norm of G. Each such op has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct NgramGate {
    pub input: Buf,
    pub streams: usize,
    pub key_norm: Vector,
    pub query_norm: Vector,
    pub conv_norm: Vector,
    pub eps: f32,
    pub taps: usize,
    /// Tokens from one tap to the next.
    pub dilation: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub conv: Vector,
    pub out: Buf,
}

impl NgramGate {
    /// The width of all streams.
    pub fn channels(&self) -> usize {
        self.key_norm.len()
    }

    /// That of one stream.
    pub fn width(&self) -> usize {
        self.channels() / self.streams
    }

    /// How many earlier tokens the convolution reaches back.
    pub fn depth(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    pub(super) fn check(&self, program: &Program) -> Result<()> {
        expect_streams(&self.key_norm, self.streams)?;
        ensure!(self.taps > 0 && self.dilation > 0, "the convolution cannot be empty");
        let (found, all) = ([self.query_norm.len(), self.conv_norm.len(), self.conv.len()], self.channels());
        ensure!(found == [all, all, all * self.taps], "norms and a convolution of {found:?} do not fit {all} channels");
        program.expect(self.input, all + self.width(), Precision::F32)?;
        program.expect(self.out, all, Precision::F32)
    }
}
