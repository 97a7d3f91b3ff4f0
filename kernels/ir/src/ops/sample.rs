//! The LM head and the sampler.

use super::linear::matmul_tolerance;
use crate::operator::{matrices, operands};
use crate::{Buf, FP8_BLOCK, Format, Matrix, Noise, Operator, Result, Setting, WeightClass, ensure};

/// Answers the batch's sample requests from the logits `scale · head · input`. `input` is bf16.
#[derive(Debug, Clone)]
pub struct Sample {
    pub input: Buf,
    pub head: Matrix,
    pub scale: f32,
    /// Ids from here up are padding: they count in log-probabilities, but are never sampled or listed.
    pub vocabulary: usize,
}

impl Operator for Sample {
    fn name(&self) -> &'static str {
        "sample"
    }

    fn check(&self) -> Result<()> {
        let rows = self.head.rows;
        ensure!((1..=rows).contains(&self.vocabulary), "{} tokens do not fit {rows} rows", self.vocabulary);
        Ok(())
    }

    operands! { |op|
        input: Read, Bf16, op.head.cols;
    }

    matrices!(|head| WeightClass::LmHead.of([head]));

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::number("the logit scale", self.scale)]
    }

    fn tolerance(&self) -> f64 {
        matmul_tolerance(std::slice::from_ref(&self.head))
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        self.head.shrink(scale)?;
        self.vocabulary = self.head.rows - self.head.rows / 8;
        Ok(())
    }

    fn shrink_for_timing(&mut self) -> Result<()> {
        /// More than most cards' caches hold.
        const TIMED_BYTES: usize = 64 << 20;
        let rows = (TIMED_BYTES / self.head.format.row_bytes(self.head.cols)).next_multiple_of(FP8_BLOCK);
        self.head.keep_rows(rows.clamp(1, self.head.rows))?;
        self.vocabulary = self.vocabulary.min(self.head.rows);
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        let head = noise.matrix(format, 131, format.block_cols().max(128));
        vec![("cell", Self { input: Buf::UNSET, head, scale: 2.0, vocabulary: 120 })]
    }
}
