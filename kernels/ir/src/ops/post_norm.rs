//! The RMSNorm of a block's result, on its way into the residual stream.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Setting, Vector};

/// `out = weight · input / sqrt(mean(input²) + eps)`, between f32 buffers. `input` is left as zeros, for the next block
/// to add to.
#[derive(Debug, Clone)]
pub struct PostNorm {
    pub input: Buf,
    pub weight: Vector,
    pub eps: f32,
    pub out: Buf,
    /// With `Some(scale)`, `out = scale · (out + result)` instead of `out = result`.
    pub add: Option<f32>,
}

impl Operator for PostNorm {
    fn name(&self) -> &'static str {
        "post-norm"
    }

    operands! { |op|
        input: Drain, F32, op.weight.len();
        out: if op.add.is_some() { Accumulate } else { Write }, F32, op.weight.len();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.weight]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::eps(self.eps)]
    }

    fn tolerance(&self) -> f64 {
        // Nothing is rounded below f32, but a small result is judged after it has joined a large sum.
        2e-4
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let mut example = |width, add| Self {
            input: Buf::UNSET,
            weight: noise.vector(width, 1.0, 0.3),
            eps: 0.05,
            out: Buf::UNSET,
            add,
        };
        vec![("odd", example(67, Some(0.7))), ("odd-write", example(68, None)), ("tiled", example(2816, Some(1.0)))]
    }
}
