//! A batch as the tables that kernels read.

use spillway_backend::{Batch, Layout, PAGE_TOKENS, Result, Token, ensure};

use crate::abi::{Costs, DELTA_CHUNK, NONE, Pick, Row, Sequence};
use crate::arena::aligned;
use crate::shared::{Ptr, Shared, put_all};

/// The most one-token sequences whose step the device plans by itself.
pub const MAX_DECODE: usize = 128;

/// Equal parts of the arena, such as the KV cache's pages. Kernels get their addresses with each step, never their
/// ids, so a part can move without a graph being captured again.
#[derive(Debug, Clone, Copy, Default)]
pub struct Parts {
    pub start: Ptr<u8>,
    pub bytes: usize,
}

impl Parts {
    fn address(&self, id: u32) -> u64 {
        self.start.at(id as usize * self.bytes).0
    }
}

/// A step's sizes, and where its tables are on the device. For a decode step, both follow from `tokens` and `picks`.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub tokens: usize,
    /// Sequences with one row, which come first in the table, and those with more.
    pub singles: usize,
    pub runs: usize,
    pub longest: usize,
    pub picks: usize,
    pub costs: Ptr<Costs>,
    pub row_table: Ptr<Row>,
    pub sequence_table: Ptr<Sequence>,
    pub pick_table: Ptr<Pick>,
    pub page_table: Ptr<u64>,
    pub table_bytes: usize,
}

impl Step {
    /// Whether the step needs nothing of the host once it is launched.
    pub fn is_decode(&self) -> bool {
        self.runs == 0 && self.tokens <= MAX_DECODE
    }

    pub fn run_table(&self) -> Ptr<Sequence> {
        self.sequence_table.at(self.singles)
    }

    /// The most bytes that tables can take. Sequences may share pages, so ids can repeat.
    pub fn capacity(layout: &Layout) -> usize {
        aligned(size_of::<Costs>())
            + aligned(layout.step_tokens * size_of::<Row>())
            + aligned(layout.sequences * size_of::<Sequence>())
            + aligned(layout.step_tokens * size_of::<Pick>())
            + aligned(layout.pages.saturating_mul(layout.sequences.min(8) * size_of::<u64>()))
    }

    /// Writes the tables of a checked batch into `out`, which is then copied to `device`.
    pub fn write(
        batch: &Batch,
        costs: Costs,
        pages: Parts,
        states: Parts,
        out: &mut [u8],
        device: Ptr<u8>,
    ) -> Result<Self> {
        let singles = batch.sequences.iter().filter(|sequence| sequence.rows == 1).count();
        let mut sequences = vec![Sequence::default(); batch.sequences.len()];
        let (mut rows, mut addresses) = (Vec::with_capacity(batch.tokens.len()), Vec::new());
        let (mut next_single, mut next_run, mut chunks) = (0, singles, 0);
        for sequence in &batch.sequences {
            let place = if sequence.rows == 1 { &mut next_single } else { &mut next_run };
            sequences[*place] = Sequence {
                state_from: states.address(sequence.state_from),
                state_to: states.address(sequence.state_to),
                first_row: rows.len() as u32,
                rows: sequence.rows as u32,
                position: sequence.position as u32,
                first_page: addresses.len() as u32,
                first_chunk: chunks as u32,
            };
            let tokens = &batch.tokens[rows.len()..][..sequence.rows];
            rows.extend(tokens.iter().zip(sequence.position as u32..).map(|(token, position)| {
                let (token, lane) = match *token {
                    Token::Id(id) => (id, NONE),
                    Token::Lane(lane) => (0, lane),
                };
                Row { token, lane, position, sequence: *place as u32 }
            }));
            let used = (sequence.position + sequence.rows).div_ceil(PAGE_TOKENS);
            addresses.extend(sequence.pages[..used].iter().map(|&page| pages.address(page)));
            chunks += sequence.rows.div_ceil(DELTA_CHUNK);
            *place += 1;
        }
        let picks = batch.picks.iter().map(|pick| Pick {
            seed: pick.sampling.seed,
            row: pick.row as u32,
            position: rows[pick.row].position,
            temperature: pick.sampling.temperature,
            top_k: pick.sampling.top_k,
            top_p: pick.sampling.top_p,
            forced: pick.forced.unwrap_or(NONE),
            lane: pick.lane.unwrap_or(NONE),
            top_logprobs: pick.top_logprobs as u32,
        });
        let mut tables = Tables { out, device, used: 0 };
        Ok(Self {
            tokens: rows.len(),
            singles,
            runs: sequences.len() - singles,
            longest: batch.sequences.iter().map(|sequence| sequence.rows).max().unwrap_or(0),
            picks: batch.picks.len(),
            costs: tables.append(&[costs])?,
            row_table: tables.append(&rows)?,
            sequence_table: tables.append(&sequences)?,
            pick_table: tables.append(&picks.collect::<Vec<_>>())?,
            page_table: tables.append(&addresses)?,
            table_bytes: tables.used,
        })
    }
}

/// Tables written one after another on the host, and addressed as they will be on the device.
pub struct Tables<'a> {
    pub out: &'a mut [u8],
    pub device: Ptr<u8>,
    pub used: usize,
}

impl Tables<'_> {
    pub fn append<T: Shared>(&mut self, values: &[T]) -> Result<Ptr<T>> {
        let start = self.used;
        self.used += aligned(size_of_val(values));
        ensure!(self.used <= self.out.len(), "a step's tables exceed their {} bytes", self.out.len());
        put_all(values, &mut self.out[start..]);
        Ok(self.device.at(start).cast())
    }
}
