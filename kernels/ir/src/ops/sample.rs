//! The LM head and the sampler.

use crate::{Buf, Matrix, Precision, Program, Result, ensure};

/// Answers the batch's sample requests from the logits `scale · head · input`. `input` is bf16.
#[derive(Debug, Clone)]
pub struct Sample {
    pub input: Buf,
    pub head: Matrix,
    pub scale: f32,
    /// Ids from here up are padding: they count in log-probabilities, but are never sampled or listed.
    pub vocabulary: usize,
}

impl Sample {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let rows = self.head.rows;
        ensure!((1..=rows).contains(&self.vocabulary), "{} tokens do not fit {rows} rows", self.vocabulary);
        program.expect(self.input, self.head.cols, Precision::Bf16)
    }
}
