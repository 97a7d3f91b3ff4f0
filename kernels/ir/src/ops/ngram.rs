//! The hashed n-gram embedding's lookup.

use std::ops::Range;

use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Setting, State, WeightClass, ensure};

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
}

impl Operator for Ngram {
    fn name(&self) -> &'static str {
        "ngram"
    }

    fn check(&self) -> Result<()> {
        let (tokens, heads, rows) = (self.multipliers.len(), self.heads.len(), self.table.rows);
        ensure!(tokens > 1 && heads.is_multiple_of(tokens - 1), "{heads} heads cannot share hashes of {tokens} tokens");
        let within = self.heads.iter().all(|head| !head.is_empty() && head.end as usize <= rows);
        ensure!(within, "every head needs some of the table's {rows} rows");
        Ok(())
    }

    operands! { |op|
        out: Write, Bf16, op.width();
    }

    matrices!(|table| WeightClass::NgramTable.of([table]));

    fn projection_class(&self) -> Option<WeightClass> {
        Some(WeightClass::NgramProjections)
    }

    fn state(&self) -> Option<State> {
        Some(State::History { depth: self.depth(), width: 1 })
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.depth()]
    }

    fn settings(&self) -> Vec<Setting> {
        // Whole numbers must be equal, which pieces this small are if they are close.
        let ranges = self.heads.iter().flat_map(|rows| [rows.start, rows.end]).chain([self.boundary]).map(u64::from);
        let bytes = self.multipliers.iter().copied().chain(ranges).flat_map(u64::to_le_bytes);
        vec![Setting::list("a byte of the n-gram hash's constants", bytes)]
    }

    fn tolerance(&self) -> f64 {
        4e-3
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        self.table.shrink(scale)?;
        let rows = self.table.rows as u32;
        self.heads = (0..self.heads.len() as u32).map(|head| head % rows..rows).collect();
        self.boundary = self.boundary.min(9);
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        vec![("cell", noise.ngram(format, [3, 1, 160usize.next_multiple_of(format.block_cols())]))]
    }
}

impl Noise {
    /// Each hash of up to `tokens` tokens has `heads` heads. Multiples of the multipliers pass 32 bits.
    pub fn ngram(&mut self, format: Format, [tokens, heads, cols]: [usize; 3]) -> Ngram {
        let heads: Vec<_> = (0..((tokens - 1) * heads) as u32).map(|head| 70 * head..71 * head + 53).collect();
        let table = self.matrix(format, heads[heads.len() - 1].end as usize, cols);
        let multipliers = (0..tokens).map(|_| self.seed() >> 18 | 1).collect();
        Ngram { table, multipliers, heads, boundary: 7, out: Buf::UNSET }
    }
}
