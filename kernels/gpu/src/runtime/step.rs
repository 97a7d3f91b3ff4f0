//! A batch as the tables that kernels read.

use spillway_backend::{Batch, Layout, PAGE_TOKENS, Result, SHORT_ROWS, Shaping, Token, ensure};

use crate::abi::{Costs, DELTA_CHUNK, NONE, Nudge, Pick, Row, Sequence};
use crate::arena::aligned;
use crate::experts::Experts;
use crate::shared::{Ptr, Shared, put_all};

/// The most rows of short sequences whose step the device plans by itself.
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

/// The KV cache's own pages, and after them those that the expert cache has lent.
#[derive(Debug, Clone, Copy)]
pub struct Pages<'a> {
    pub own: Parts,
    pub own_count: usize,
    pub lent: &'a [u64],
}

impl Pages<'_> {
    fn address(&self, id: u32) -> Result<u64> {
        let Some(index) = (id as usize).checked_sub(self.own_count) else { return Ok(self.own.address(id)) };
        ensure!(index < self.lent.len(), "page {id} has no memory, as only {} are borrowed", self.lent.len());
        Ok(self.lent[index])
    }
}

/// A step's sizes, and where its tables are on the device. For a decode step, both follow from `tokens` and `picks`.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub tokens: usize,
    pub drafting: bool,
    /// Its experts are planned by the host, whatever its size.
    pub host_plans: bool,
    /// Rows of short sequences, which come first in the table, and long sequences.
    pub singles: usize,
    pub runs: usize,
    pub longest: usize,
    /// The fewest tokens that a long sequence has in the cache already.
    pub least_cached: usize,
    /// The most tokens that a sequence has after the step.
    pub furthest: usize,
    pub picks: usize,
    pub costs: Ptr<Costs>,
    pub row_table: Ptr<Row>,
    pub sequence_table: Ptr<Sequence>,
    pub pick_table: Ptr<Pick>,
    pub page_table: Ptr<u64>,
}

impl Step {
    /// Whether the step needs nothing of the host once it is launched.
    pub fn is_decode(&self) -> bool {
        self.runs == 0 && self.tokens <= MAX_DECODE && !self.host_plans
    }

    pub fn run_table(&self) -> Ptr<Sequence> {
        self.sequence_table.at(self.singles)
    }

    /// The most bytes that tables can take. Sequences may share pages, so each could list them all.
    pub fn capacity(layout: &Layout) -> usize {
        aligned(size_of::<Costs>())
            + aligned(layout.step_tokens * size_of::<Row>())
            + aligned(layout.step_tokens * size_of::<Sequence>())
            + aligned(layout.step_tokens * size_of::<Pick>())
            + aligned(layout.pages.saturating_mul(layout.sequences * size_of::<u64>()))
    }

    /// The most bytes that snapshots, masks and nudges can take.
    pub fn extras_capacity(layout: &Layout, vocabulary: usize) -> usize {
        // Each sequence's snapshots and nudges may end in padding.
        Shaping::most(layout) * (2 * aligned(1) + aligned(4 * vocabulary.div_ceil(32)))
            + aligned(layout.step_tokens / PAGE_TOKENS * size_of::<u64>())
            + aligned(Shaping::most_nudges(layout, vocabulary) * size_of::<Nudge>())
    }

    /// Writes the tables of a checked batch. Kernels reach what is in `extras` only through addresses in `tables`.
    pub fn write(
        batch: &Batch,
        layout: &Layout,
        experts: &Experts,
        pages: Pages<'_>,
        states: Parts,
        [tables, extras]: &mut [Tables<'_>; 2],
    ) -> Result<Self> {
        let is_short = |rows: usize| rows <= SHORT_ROWS || layout.deterministic;
        let lengths = || batch.sequences.iter().map(|sequence| sequence.rows);
        let singles: usize = lengths().filter(|&rows| is_short(rows)).sum();
        let runs = lengths().filter(|&rows| !is_short(rows)).count();
        let mut sequences = vec![Sequence::default(); singles + runs];
        let (mut rows, mut addresses) = (Vec::with_capacity(batch.tokens.len()), Vec::new());
        let (mut next_single, mut next_run, mut chunks) = (0, singles, 0);
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let (mut snapshots, stride) = (Vec::new(), sequence.snapshot_stride());
            for snapshot in batch.snapshots_of(index) {
                snapshots.resize(sequence.rows / stride, 0);
                snapshots[snapshot.rows / stride - 1] = states.address(snapshot.slot);
            }
            let whole = Sequence {
                state_from: states.address(sequence.state_from),
                state_to: states.address(sequence.state_to),
                snapshots: extras.append_any(&snapshots)?,
                snapshot_stride: stride as u32,
                first_row: rows.len() as u32,
                rows: sequence.rows as u32,
                offset: 0,
                position: sequence.position as u32,
                first_page: addresses.len() as u32,
                first_chunk: chunks as u32,
            };
            let (place, entries) =
                if is_short(sequence.rows) { (&mut next_single, whole.rows) } else { (&mut next_run, 1) };
            for (offset, entry) in (0..entries).zip(&mut sequences[*place..]) {
                let (first_row, position) = (whole.first_row + offset, whole.position + offset);
                *entry = Sequence { first_row, position, rows: whole.rows - offset, offset, ..whole };
            }
            let tokens = &batch.tokens[rows.len()..][..sequence.rows];
            rows.extend(tokens.iter().zip(0..).map(|(token, offset): (_, u32)| {
                let (token, lane) = match *token {
                    Token::Id(id) => (id, NONE),
                    Token::Lane(lane) => (0, lane),
                };
                Row {
                    token,
                    lane,
                    position: whole.position + offset,
                    sequence: *place as u32 + offset.min(entries - 1),
                }
            }));
            let used = (sequence.position + sequence.rows).div_ceil(PAGE_TOKENS);
            for &page in &sequence.pages[..used] {
                addresses.push(pages.address(page)?);
            }
            chunks += sequence.rows.div_ceil(DELTA_CHUNK);
            *place += entries as usize;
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
            ..Pick::default()
        });
        let mut picks: Vec<_> = picks.collect();
        for Shaping { pick, nudges, allowed, min_p } in &batch.shapings {
            let nudges = Vec::from_iter(nudges.iter().map(|n| Nudge { id: n.id, penalty: n.penalty, bias: n.bias }));
            picks[*pick] = Pick {
                allowed: extras.append_any(allowed.as_deref().unwrap_or_default())?,
                nudges: extras.append_any(&nudges)?,
                nudge_count: nudges.len() as u32,
                min_p: *min_p,
                ..picks[*pick]
            };
        }
        Ok(Self {
            tokens: rows.len(),
            singles,
            runs,
            drafting: batch.drafting,
            host_plans: experts.host_plans,
            least_cached: sequences[singles..].iter().map(|run| run.position as usize).min().unwrap_or(0),
            longest: lengths().max().unwrap_or(0),
            furthest: batch.sequences.iter().map(|sequence| sequence.position + sequence.rows).max().unwrap_or(0),
            picks: batch.picks.len(),
            costs: tables.append(&[experts.costs()])?,
            row_table: tables.append(&rows)?,
            sequence_table: tables.append(&sequences)?,
            pick_table: tables.append(&picks)?,
            page_table: tables.append(&addresses)?,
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

    /// Null if there are no values.
    fn append_any<T: Shared>(&mut self, values: &[T]) -> Result<Ptr<T>> {
        if values.is_empty() { Ok(Ptr::default()) } else { self.append(values) }
    }
}
