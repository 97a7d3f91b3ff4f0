//! The gate and convolution that add an n-gram embedding to the residual streams.

use super::expect_streams;
use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Setting, State, Vector, ensure};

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
}

impl Operator for NgramGate {
    fn name(&self) -> &'static str {
        "ngram-gate"
    }

    fn check(&self) -> Result<()> {
        expect_streams(&self.key_norm, self.streams)?;
        ensure!(self.taps > 0 && self.dilation > 0, "the convolution cannot be empty");
        let (found, all) = ([self.query_norm.len(), self.conv_norm.len(), self.conv.len()], self.channels());
        ensure!(found == [all, all, all * self.taps], "norms and a convolution of {found:?} do not fit {all} channels");
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.channels() + op.width();
        out: Accumulate, F32, op.channels();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.key_norm, &self.query_norm, &self.conv_norm, &self.conv]
    }

    fn state(&self) -> Option<State> {
        Some(State::History { depth: self.depth(), width: self.channels() })
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.taps, self.dilation]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::eps(self.eps), Setting::size("the n-gram dilation", self.dilation)]
    }

    fn tolerance(&self) -> f64 {
        5e-4
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![("odd", noise.ngram_gate([3, 67, 2, 2])), ("one-tap", noise.ngram_gate([2, 8, 1, 3]))]
    }
}

impl Noise {
    pub fn ngram_gate(&mut self, [streams, width, taps, dilation]: [usize; 4]) -> NgramGate {
        let [key_norm, query_norm, conv_norm] = [(); 3].map(|()| self.vector(streams * width, 1.0, 0.3));
        let conv = self.vector(streams * width * taps, 0.0, 0.6);
        NgramGate {
            input: Buf::UNSET,
            streams,
            key_norm,
            query_norm,
            conv_norm,
            eps: 1e-2,
            taps,
            dilation,
            conv,
            out: Buf::UNSET,
        }
    }
}
