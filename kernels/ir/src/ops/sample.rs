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
    /// With `Some(cap)`, each logit z then becomes `cap · tanh(z / cap)`.
    pub softcap: Option<f32>,
    /// Ids from here up are padding: they count in log-probabilities, but are never sampled or listed.
    pub vocabulary: usize,
}

impl Sample {
    /// With logits that are neither scaled nor capped.
    pub fn new(input: Buf, head: Matrix, vocabulary: usize) -> Self {
        Self { input, head, scale: 1.0, softcap: None, vocabulary }
    }
}

impl Operator for Sample {
    fn name(&self) -> &'static str {
        "sample"
    }

    fn check(&self) -> Result<()> {
        let rows = self.head.rows;
        ensure!((1..=rows).contains(&self.vocabulary), "{} tokens do not fit {rows} rows", self.vocabulary);
        ensure!(self.softcap.is_none_or(|cap| cap > 0.0), "a soft cap must be positive");
        Ok(())
    }

    operands! { |op|
        input: Read, Bf16, op.head.cols;
    }

    matrices!(|head| WeightClass::LmHead.of([head]));

    fn specialization(&self) -> Vec<usize> {
        vec![self.softcap.is_some().into()]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::number("the logit scale", self.scale), Setting::list("the logits' soft cap", self.softcap)]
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
        vec![("cell", Self { scale: 2.0, ..Self::new(Buf::UNSET, head, 120) })]
    }
}
