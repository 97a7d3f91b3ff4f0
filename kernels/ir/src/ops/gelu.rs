//! GELU on its own, between the two matmuls of an MLP that has no gate.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator};

/// `out = input · Φ(input)`, from an f32 buffer to a bf16 one.
#[derive(Debug, Clone)]
pub struct Gelu {
    pub input: Buf,
    pub width: usize,
    /// Otherwise it is the tanh approximation.
    pub exact: bool,
    pub out: Buf,
}

impl Gelu {
    /// The exact one is `x · sigmoid(x · P(x²))` within 2e-6 of x, for the polynomial P with these terms, lowest first.
    /// So one kernel serves both.
    const EXACT_TERMS: [f32; 5] = [1.595_739_1, 7.278_561_6e-2, -1.764_390_3e-4, -7.320_006e-5, 2.837_062_8e-6];

    pub fn terms(&self) -> [f32; 5] {
        let [linear, cubic] = crate::Activation::GELU_TERMS;
        if self.exact { Self::EXACT_TERMS } else { [linear, cubic, 0.0, 0.0, 0.0] }
    }
}

impl Operator for Gelu {
    fn name(&self) -> &'static str {
        "gelu"
    }

    operands! { |op|
        input: Read, F32, op.width;
        out: Write, Bf16, op.width;
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.exact.into()]
    }

    fn tolerance(&self) -> f64 {
        4e-3
    }

    fn examples(_: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let example = |width, exact| Self { input: Buf::UNSET, width, exact, out: Buf::UNSET };
        vec![("odd", example(67, true)), ("tiled", example(1152, false))]
    }
}
