//! A batch's metadata as the kernels read it: positions, the block table, and the sampling parameters.

use spillway_ir::{BackendConfig, Batch, ImageSpan, LogitsProcessing, PAGE_TOKENS, Result, SHORT_ROWS, Token, ensure};

use crate::compile::abi::{self, Costs, DELTA_CHUNK, LogitAdjustment, NONE, Row, SampleRequest, Sequence};
use crate::compile::shared::{Ptr, Shared, put_all};
use crate::expert_cache::ExpertCache;
use crate::runtime::arena::aligned;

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
    pub fn address(&self, id: u32) -> u64 {
        self.start.at(id as usize * self.bytes).0
    }
}

/// The KV cache's fixed pages, and after them the elastic ones in use.
#[derive(Debug, Clone, Copy)]
pub struct Pages<'a> {
    pub own: Parts,
    pub fixed_count: usize,
    pub elastic: &'a [u64],
    /// Each sliding window, with the pages of its cache group.
    pub windows: &'a [(usize, Parts)],
}

impl Pages<'_> {
    pub fn address(&self, id: u32) -> Result<u64> {
        let Some(index) = (id as usize).checked_sub(self.fixed_count) else { return Ok(self.own.address(id)) };
        ensure!(
            index < self.elastic.len(),
            "page {id} has no memory, as only {} elastic pages have",
            self.elastic.len()
        );
        Ok(self.elastic[index])
    }
}

/// A step's sizes, and where its tables are on the device. For a decode step, both follow from `tokens` and
/// `sample_requests`.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub tokens: usize,
    pub drafting: bool,
    pub has_image_rows: bool,
    /// Its experts are planned by the host, whatever its size.
    pub host_plans: bool,
    /// Rows of short (decode) sequences, which come first in the table, and the number of long (prefill) ones.
    pub decode_rows: usize,
    pub prefills: usize,
    pub longest: usize,
    /// The fewest tokens that a long sequence has in the cache already.
    pub min_cached: usize,
    /// The most tokens that a sequence has after the step.
    pub furthest: usize,
    pub sample_requests: usize,
    pub costs: Ptr<Costs>,
    pub row_table: Ptr<Row>,
    /// One copy for each cache group, which differ in where their block tables start.
    pub sequence_table: Ptr<Sequence>,
    pub sample_request_table: Ptr<SampleRequest>,
    pub page_table: Ptr<u64>,
}

impl Step {
    /// Whether the step needs nothing of the host once it is launched.
    pub fn is_decode(&self) -> bool {
        self.prefills == 0 && self.tokens <= MAX_DECODE && !self.host_plans
    }

    /// The step as the ops of one [cache group](crate::runtime::builder::Builder::cache_group) see it.
    pub fn in_cache_group(&self, group: usize) -> Self {
        Self { sequence_table: self.sequence_table.at(group * (self.decode_rows + self.prefills)), ..*self }
    }

    pub fn prefill_table(&self) -> Ptr<Sequence> {
        self.sequence_table.at(self.decode_rows)
    }

    /// The most bytes that tables can take. Sequences may share pages, so each could list them all.
    pub fn capacity(config: &BackendConfig, windows: &[usize]) -> usize {
        let in_windows = windows.iter().map(|&window| config.group_pages(Some(window)) + 1);
        let pages = in_windows.fold(config.pages, usize::saturating_add);
        aligned(size_of::<Costs>())
            + aligned(config.max_num_batched_tokens * size_of::<Row>())
            + aligned((1 + windows.len()) * config.max_num_batched_tokens * size_of::<Sequence>())
            + aligned(config.max_num_batched_tokens * size_of::<SampleRequest>())
            + aligned(pages.saturating_mul(config.sequences * size_of::<u64>()))
    }

    /// The most bytes that the spans of images can take.
    pub fn image_capacity(config: &BackendConfig) -> usize {
        aligned(ImageSpan::max_per_step(config) * size_of::<abi::ImageSpan>()) + config.sequences * aligned(1)
    }

    /// The most bytes that images, snapshots, masks and adjustments can take.
    pub fn extras_capacity(config: &BackendConfig, vocabulary: usize) -> usize {
        // Each sequence's snapshots and adjustments may end in padding.
        LogitsProcessing::max_per_step(config) * (2 * aligned(1) + aligned(4 * vocabulary.div_ceil(32)))
            + aligned(config.max_num_batched_tokens / PAGE_TOKENS * size_of::<u64>())
            + aligned(LogitsProcessing::max_adjustments(config, vocabulary) * size_of::<LogitAdjustment>())
            + Self::image_capacity(config)
    }

    /// Writes the tables of a checked batch. Kernels reach what is in `extras` only through addresses in `tables`.
    pub fn write(
        batch: &Batch,
        config: &BackendConfig,
        experts: &ExpertCache,
        pages: Pages<'_>,
        states: Parts,
        [tables, extras]: &mut [Tables<'_>; 2],
    ) -> Result<Self> {
        let is_short = |rows: usize| rows <= SHORT_ROWS || config.deterministic;
        let lengths = || batch.sequences.iter().map(|sequence| sequence.rows);
        let decode_rows: usize = lengths().filter(|&rows| is_short(rows)).sum();
        let prefills = lengths().filter(|&rows| !is_short(rows)).count();
        let table_len = decode_rows + prefills;
        let mut sequences = vec![Sequence::default(); (1 + pages.windows.len()) * table_len];
        let (mut rows, mut addresses) = (Vec::with_capacity(batch.tokens.len()), Vec::new());
        let (mut next_decode, mut next_prefill, mut chunks) = (0, decode_rows, 0);
        let mut image_rows = 0usize;
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let images = Vec::from_iter(sequence.images.iter().zip(sequence.image_positions()).map(|(span, own)| {
                image_rows += own.len();
                let [start, len, columns, merge, rope_lag, row_offset] =
                    [span.start, span.len, span.columns, span.merge, span.rope_lag(), image_rows.wrapping_sub(own.end)]
                        .map(|value| value as u32);
                abi::ImageSpan { start, len, columns, merge, rope_lag, row_offset }
            }));
            let (mut snapshots, stride) = (Vec::new(), sequence.snapshot_stride());
            for snapshot in batch.snapshots_of(index) {
                snapshots.resize(sequence.rows / stride, 0);
                snapshots[snapshot.rows / stride - 1] = states.address(snapshot.slot);
            }
            let whole = Sequence {
                state_from: states.address(sequence.state_from),
                state_to: states.address(sequence.state_to),
                snapshots: extras.append_any(&snapshots)?,
                images: extras.append_any(&images)?,
                image_count: images.len() as u32,
                snapshot_stride: stride as u32,
                first_row: rows.len() as u32,
                rows: sequence.rows as u32,
                offset: 0,
                position: sequence.position as u32,
                first_page: addresses.len() as u32,
                first_chunk: chunks as u32,
                rope_offset: sequence.rope_offset.cast_unsigned(),
            };
            let (place, entries) =
                if is_short(sequence.rows) { (&mut next_decode, whole.rows) } else { (&mut next_prefill, 1) };
            for (offset, entry) in (0..entries).zip(&mut sequences[*place..]) {
                let (first_row, position) = (whole.first_row + offset, whole.position + offset);
                *entry = Sequence { first_row, position, rows: whole.rows - offset, offset, ..whole };
            }
            let tokens = &batch.tokens[rows.len()..][..sequence.rows];
            rows.extend(tokens.iter().zip(0..).map(|(token, offset): (_, u32)| {
                let (token, token_slot) = match *token {
                    Token::Id(id) => (id, NONE),
                    Token::Slot(token_slot) => (0, token_slot),
                };
                Row {
                    token,
                    token_slot,
                    position: whole.position + offset,
                    sequence: *place as u32 + offset.min(entries - 1),
                }
            }));
            let used = (sequence.position + sequence.rows).div_ceil(PAGE_TOKENS);
            for &page in &sequence.pages[..used] {
                addresses.push(pages.address(page)?);
            }
            for (group, (window, pool)) in (1..).zip(pages.windows) {
                let (table, seen) = (sequence.block_table(Some(*window)), sequence.pages_seen(Some(*window)));
                // Kernels index from the sequence's first page, which here lies within the full-attention table. A
                // null address stands before the window, so that a read of that page faults.
                addresses.push(0);
                let first_page = (addresses.len() - seen.start) as u32;
                addresses.extend(seen.map(|index| pool.address(table.page(index))));
                for entry in *place..*place + entries as usize {
                    sequences[group * table_len + entry] = Sequence { first_page, ..sequences[entry] };
                }
            }
            chunks += sequence.rows.div_ceil(DELTA_CHUNK);
            *place += entries as usize;
        }
        let sample_requests = batch.sample_requests.iter().map(|sample_request| SampleRequest {
            seed: sample_request.sampling.seed,
            row: sample_request.row as u32,
            position: rows[sample_request.row].position,
            temperature: sample_request.sampling.temperature,
            top_k: sample_request.sampling.top_k,
            top_p: sample_request.sampling.top_p,
            forced: sample_request.forced.unwrap_or(NONE),
            token_slot: sample_request.token_slot.unwrap_or(NONE),
            top_logprobs: sample_request.top_logprobs as u32,
            ..SampleRequest::default()
        });
        let mut sample_requests: Vec<_> = sample_requests.collect();
        for LogitsProcessing { sample_request, adjustments, allowed, min_p } in &batch.logits_processing {
            let adjustments = Vec::from_iter(adjustments.iter().map(|n| LogitAdjustment {
                id: n.id,
                penalty: n.penalty,
                bias: n.bias,
            }));
            sample_requests[*sample_request] = SampleRequest {
                allowed: extras.append_any(allowed.as_deref().unwrap_or_default())?,
                adjustments: extras.append_any(&adjustments)?,
                adjustment_count: adjustments.len() as u32,
                min_p: *min_p,
                ..sample_requests[*sample_request]
            };
        }
        Ok(Self {
            tokens: rows.len(),
            decode_rows,
            prefills,
            drafting: batch.drafting,
            has_image_rows: image_rows > 0,
            host_plans: experts.host_plans,
            min_cached: sequences[decode_rows..table_len].iter().map(|run| run.position as usize).min().unwrap_or(0),
            longest: lengths().max().unwrap_or(0),
            furthest: batch.sequences.iter().map(|sequence| sequence.position + sequence.rows).max().unwrap_or(0),
            sample_requests: batch.sample_requests.len(),
            costs: tables.append(&[experts.costs()])?,
            row_table: tables.append(&rows)?,
            sequence_table: tables.append(&sequences)?,
            sample_request_table: tables.append(&sample_requests)?,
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
