//! The hashed n-gram embedding's lookup.

use std::ops::Range;

use crate::{Buf, Matrix, Precision, Program, Result, ensure};

/// Looks up a row of `table` for each head, by a hash of the latest tokens, and lays them end to end in a bf16 buffer.
///
/// The hash of n tokens is the xor of each one's product with its multiplier, the current token's first. The heads are
/// shared out evenly among the hashes of 2 tokens, 3 tokens and so on. Before the start of a sequence, and before an
/// earlier `boundary`, every token reads as `boundary`. Each such op has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct Ngram {
    pub table: Matrix,
    pub multipliers: Vec<u64>,
    /// A head reads the row `start + hash mod len` of its range.
    pub heads: Vec<Range<u32>>,
    pub boundary: u32,
    pub out: Buf,
}

impl Ngram {
    /// How many earlier tokens count.
    pub fn depth(&self) -> usize {
        self.multipliers.len() - 1
    }

    pub fn width(&self) -> usize {
        self.heads.len() * self.table.cols
    }

    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let (tokens, heads, rows) = (self.multipliers.len(), self.heads.len(), self.table.rows);
        ensure!(tokens > 1 && heads.is_multiple_of(tokens - 1), "{heads} heads cannot share hashes of {tokens} tokens");
        let within = self.heads.iter().all(|head| !head.is_empty() && head.end as usize <= rows);
        ensure!(within, "every head needs some of the table's {rows} rows");
        program.expect(self.out, self.width(), Precision::Bf16)
    }
}
