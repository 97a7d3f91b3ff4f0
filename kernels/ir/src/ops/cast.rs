//! The cast that lets one matmul's result be the input of another, as around latent experts.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, WeightClass};

/// `out = input`, from an f32 buffer to a bf16 one. `input` is left as zeros, for a later op to add to.
#[derive(Debug, Clone)]
pub struct Cast {
    pub input: Buf,
    pub width: usize,
    pub out: Buf,
}

impl Operator for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    operands! { |op|
        input: Drain, F32, op.width;
        out: Write, Bf16, op.width;
    }

    fn projection_class(&self) -> Option<WeightClass> {
        Some(WeightClass::FeedForward)
    }

    fn tolerance(&self) -> f64 {
        4e-3
    }

    fn examples(_: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        [("odd", 67), ("tiled", 1152)]
            .map(|(name, width)| (name, Self { input: Buf::UNSET, width, out: Buf::UNSET }))
            .into()
    }
}
