//! The token shift, which gives an MTP draft head the previous hidden state.

use crate::{Buf, Precision, Program, Result, ensure};

/// Gives each row the `input` of the token before it, or zeros at position 0. `input` has either precision, and `out`
/// is f32. The last row's input is kept in a part of every state slot which all such ops of a program share.
#[derive(Debug, Clone)]
pub struct TokenShift {
    pub input: Buf,
    pub width: usize,
    pub out: Buf,
}

impl TokenShift {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let Self { input, width, out } = self;
        ensure!(input != out, "a token shift cannot write its input");
        program.expect(*input, *width, Precision::Bf16).or_else(|_| program.expect(*input, *width, Precision::F32))?;
        program.expect(*out, *width, Precision::F32)
    }
}
