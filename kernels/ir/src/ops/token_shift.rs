//! The token shift, which gives an MTP draft head the previous hidden state.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Precision, State};

/// Gives each row the `input` of the token before it, or zeros at position 0. `out` is f32. The last row's input is
/// kept in a part of every state slot which all such ops of a program share.
#[derive(Debug, Clone)]
pub struct TokenShift {
    pub input: Buf,
    /// That of `input`.
    pub precision: Precision,
    pub width: usize,
    pub out: Buf,
}

impl Operator for TokenShift {
    fn name(&self) -> &'static str {
        "carry"
    }

    operands! { |op|
        input: Read, op.precision, op.width;
        out: Write, F32, op.width;
    }

    fn state(&self) -> Option<State> {
        Some(State::Shared(self.width))
    }

    fn tolerance(&self) -> f64 {
        1e-6
    }

    fn examples(_: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let example = |precision| Self { input: Buf::UNSET, precision, width: 300, out: Buf::UNSET };
        vec![("odd", example(Precision::Bf16)), ("odd-f32", example(Precision::F32))]
    }
}
