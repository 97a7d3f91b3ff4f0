//! One step's input and output under continuous batching. Prefill and decode differ only in how many tokens a sequence
//! brings.

use std::ops::Range;

use crate::{BackendConfig, ImageSpan, LogitsProcessing, Op, Program, Result, ensure};

/// Tokens in a page of the KV cache.
pub const PAGE_TOKENS: usize = 64;
/// A sequence of no more rows than this is run as a decode step is, and may be snapshot after any of them.
pub const SHORT_ROWS: usize = 8;
/// A step with drafts has no more rows than this.
pub const MAX_VERIFIED_ROWS: usize = 128;
/// The most rows of a step with drafts that gets a CUDA graph. Each size's graph takes device memory, and a larger step
/// runs for longer than its launches take.
pub const MAX_GRAPHED_DRAFT_ROWS: usize = 24;
pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// The token last sampled into this last-token slot, which lets a step start before the one ahead of it is read.
    Slot(u32),
}

impl Token {
    pub fn id(self, token_slots: &[u32]) -> u32 {
        match self {
            Self::Id(id) => id,
            Self::Slot(token_slot) => token_slots[token_slot as usize],
        }
    }
}

/// A run of consecutive rows that belong to one request.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sequence {
    pub rows: usize,
    /// Tokens already in the cache. At 0 the recurrent state starts from zero, whatever its slot holds.
    pub position: usize,
    /// Added to its rows' positions for RoPE, and for nothing else. With it, an angle need not follow the cache slot.
    pub rope_offset: i32,
    /// In rising order, at least those that reach into the page of its first row or a later one. `rope_offset` is that
    /// of the tokens before them.
    pub images: Vec<ImageSpan>,
    /// The block table: page ids that cover at least `position + rows` tokens.
    pub pages: Vec<u32>,
    /// The block tables of the sliding-window cache groups. A group that has none here takes the ids in `pages`.
    pub window_tables: Vec<WindowTable>,
    /// The slot that holds the committed recurrent state.
    pub state_from: u32,
    /// The slot that gets the new state. If it differs, `state_from` is left intact and the step can be undone.
    pub state_to: u32,
}

/// The block table of the cache group with one sliding window. Its ids are those of the group's own pages.
#[derive(Debug, Clone, PartialEq)]
pub struct WindowTable {
    pub window: usize,
    /// How many of the sequence's pages are left out at the start, as none of its rows sees them.
    pub first: usize,
    pub pages: Vec<u32>,
}

/// A sequence's pages in one cache group, from the `first` on.
#[derive(Debug, Clone, Copy)]
pub struct PageIds<'a> {
    pub first: usize,
    pub pages: &'a [u32],
}

impl PageIds<'_> {
    /// The id of the sequence's page of this index.
    #[inline]
    pub fn page(&self, index: usize) -> u32 {
        self.pages[index - self.first]
    }
}

impl Sequence {
    /// That of the ops with this window.
    pub fn block_table(&self, window: Option<usize>) -> PageIds<'_> {
        match self.window_tables.iter().find(|table| Some(table.window) == window) {
            Some(table) => PageIds { first: table.first, pages: &table.pages },
            None => PageIds { first: 0, pages: &self.pages },
        }
    }

    /// The indices of the pages that its rows read or write, in ops with this window.
    pub fn pages_seen(&self, window: Option<usize>) -> Range<usize> {
        let first = window.map_or(0, |window| (self.position + 1).saturating_sub(window));
        first / PAGE_TOKENS..(self.position + self.rows).div_ceil(PAGE_TOKENS)
    }

    /// The slot mapping: where a token lies among all those of the full-attention cache group.
    #[inline]
    pub fn cache_slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    pub fn rope_position(&self, position: usize) -> usize {
        self.rope_axes(position)[0]
    }

    pub fn snapshot_stride(&self) -> usize {
        if self.rows <= SHORT_ROWS { 1 } else { PAGE_TOKENS }
    }
}

/// A copy of a sequence's recurrent state as it was part way through a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Snapshot {
    /// An index into the batch's sequences, of one with more than one row.
    pub sequence: usize,
    /// How many of its rows come before: a positive multiple of [`Sequence::snapshot_stride`].
    pub rows: usize,
    /// A slot that nothing else in the step reads or writes.
    pub slot: u32,
}

/// How a token is sampled: the largest `logit / temperature + gumbel(seed, position, id)` among the ids kept, where
/// `position` is that of the requested row and the lowest id wins a tie.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// 0 takes the largest logit.
    pub temperature: f32,
    /// Keeps logits no smaller than the k-th largest; 0 keeps all.
    pub top_k: u32,
    /// Of those, keeps a logit while the strictly larger ones hold less than this share of their probability, after
    /// temperature. The largest always stays.
    pub top_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };
}

/// A request to sample the token that follows one row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SampleRequest {
    pub row: usize,
    pub sampling: Sampling,
    /// Scores this token instead of sampling one.
    pub forced: Option<u32>,
    /// Keeps the token on the device for [`Token::Slot`].
    pub token_slot: Option<u32>,
    pub top_logprobs: usize,
}

/// The answer to a [`SampleRequest`]. Log-probabilities are the model's own, before temperature and filters.
#[derive(Debug, Clone, PartialEq)]
pub struct SampledToken {
    /// Always a valid id, but meaningless unless `logprob` is finite.
    pub token: u32,
    /// NaN if any logit was NaN or infinite.
    pub logprob: f32,
    /// The likeliest ids, best first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Batch {
    /// Runs the program's draft head instead of its target: see [`Role`](crate::Role).
    pub drafting: bool,
    /// One per row, sequence after sequence.
    pub tokens: Vec<Token>,
    pub sequences: Vec<Sequence>,
    /// In rising order of row, at most one for each.
    pub sample_requests: Vec<SampleRequest>,
    /// In rising order of sample request, and no more than [`LogitsProcessing::max_per_step`].
    pub logits_processing: Vec<LogitsProcessing>,
    /// In rising order of sequence, then of rows.
    pub snapshots: Vec<Snapshot>,
    /// For each part of a tower's result, its values for the [rows that lie in images](Self::image_row_indices).
    pub image_rows: Vec<Vec<f32>>,
}

impl Batch {
    /// Each row's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(|sequence| sequence.position..sequence.position + sequence.rows)
    }

    /// Each row's sequence, and its position in that.
    pub fn owners(&self) -> Vec<(&Sequence, usize)> {
        let sequences = self.sequences.iter().flat_map(|sequence| std::iter::repeat_n(sequence, sequence.rows));
        sequences.zip(self.positions()).collect()
    }

    /// The position that RoPE turns each row to.
    pub fn rope_positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(|s| (s.position..s.position + s.rows).map(|position| s.rope_position(position)))
    }

    /// The positions that RoPE turns each row to.
    pub fn rope_axes(&self) -> impl Iterator<Item = [usize; 3]> {
        self.sequences.iter().flat_map(|s| (s.position..s.position + s.rows).map(|position| s.rope_axes(position)))
    }

    pub fn processing(&self, sample_request: usize) -> Option<&LogitsProcessing> {
        self.logits_processing
            .binary_search_by_key(&sample_request, |processing| processing.sample_request)
            .ok()
            .map(|index| &self.logits_processing[index])
    }

    pub fn snapshots_of(&self, sequence: usize) -> impl Iterator<Item = &Snapshot> {
        self.snapshots.iter().filter(move |snapshot| snapshot.sequence == sequence)
    }

    /// A sequence's snapshots and then its new state: how many of its rows come before each, and the slot.
    pub fn states_written(&self, sequence: usize) -> impl Iterator<Item = (usize, u32)> {
        let Sequence { rows, state_to, .. } = self.sequences[sequence];
        self.snapshots_of(sequence).map(|snapshot| (snapshot.rows, snapshot.slot)).chain([(rows, state_to)])
    }

    /// Checks every index against what was allocated. Back ends call this first, and their unsafe code relies on it.
    /// `windows` are the [program's](Program::windows).
    pub fn check(&self, program: &Program, config: &BackendConfig, windows: &[usize]) -> Result<()> {
        let rows = self.tokens.len();
        ensure!(
            (1..=config.max_num_batched_tokens).contains(&rows),
            "a step takes 1 to {} tokens: {rows}",
            config.max_num_batched_tokens
        );
        ensure!(self.sequences.len() <= config.sequences, "a step takes at most {} sequences", config.sequences);
        ensure!(self.sequences.iter().map(|s| s.rows).sum::<usize>() == rows, "sequences must cover the {rows} rows");
        for (index, s) in self.sequences.iter().enumerate() {
            let needed = (s.position + s.rows).div_ceil(PAGE_TOKENS);
            ensure!(s.rows > 0 && needed <= s.pages.len().min(config.pages), "sequence {index} lacks rows or pages");
            ensure!(s.pages.iter().all(|&page| (page as usize) < config.pages), "sequence {index} has a stray page");
            ensure!((s.state_from.max(s.state_to) as usize) < config.state_slots, "sequence {index} has a stray state");
            if s.rope_offset != 0 {
                ensure!(
                    s.position as i64 + i64::from(s.rope_offset) >= 0,
                    "sequence {index} has a negative RoPE position"
                );
            }
            let clash =
                |o: &Sequence| o.state_to == s.state_to || o.state_to == s.state_from || o.state_from == s.state_to;
            ensure!(!self.sequences[..index].iter().any(clash), "sequence {index} shares a state slot that is written");
        }
        let tables =
            program.ops.iter().filter_map(|op| if let Op::Embed(op) = op { Some(op.table.rows) } else { None });
        let ids_in = tables.min().unwrap_or(usize::MAX);
        for token in &self.tokens {
            let (index, limit) = match *token {
                Token::Id(id) => (id, ids_in),
                Token::Slot(token_slot) => (token_slot, config.sequences),
            };
            ensure!((index as usize) < limit, "{token:?} is not below {limit}");
        }
        let (ids_out, vocabulary) = program.sampler().map_or((0, 0), |op| (op.head.rows, op.vocabulary));
        ensure!(self.sample_requests.is_empty() || ids_out > 0, "this program cannot sample tokens");
        ensure!(
            self.sample_requests.is_sorted_by(|a, b| a.row < b.row),
            "sample requests must be in rising order of row"
        );
        for sample_request in &self.sample_requests {
            let fits = sample_request.row < rows
                && sample_request.top_logprobs <= MAX_TOP_LOGPROBS
                && sample_request.forced.is_none_or(|id| (id as usize) < ids_out)
                && sample_request.token_slot.is_none_or(|token_slot| (token_slot as usize) < config.sequences);
            ensure!(fits, "{sample_request:?} is out of range");
        }
        windows.iter().try_for_each(|&window| self.check_window(config, window))?;
        self.check_logits_processing(config, vocabulary)?;
        self.check_images(program, config)?;
        self.check_snapshots(config)
    }

    fn check_window(&self, config: &BackendConfig, window: usize) -> Result<()> {
        let count = config.group_pages(Some(window));
        for (index, sequence) in self.sequences.iter().enumerate() {
            let (PageIds { first, pages }, seen) =
                (sequence.block_table(Some(window)), sequence.pages_seen(Some(window)));
            let covers = first <= seen.start && seen.end - first <= pages.len() && seen.len() <= count;
            ensure!(covers, "sequence {index} lacks pages for its window of {window}");
            ensure!(pages.iter().all(|&page| (page as usize) < count), "sequence {index} has a stray page in a window");
        }
        Ok(())
    }

    fn check_logits_processing(&self, config: &BackendConfig, vocabulary: usize) -> Result<()> {
        let logits_processing = &self.logits_processing;
        let ordered = logits_processing.is_sorted_by(|a, b| a.sample_request < b.sample_request);
        ensure!(
            ordered && logits_processing.iter().all(|s| s.sample_request < self.sample_requests.len()),
            "logits processing must follow the sample requests"
        );
        let adjustments: usize = logits_processing.iter().map(|processing| processing.adjustments.len()).sum();
        let fits = logits_processing.len() <= LogitsProcessing::max_per_step(config)
            && adjustments <= LogitsProcessing::max_adjustments(config, vocabulary);
        ensure!(
            fits,
            "{} logits processings with {adjustments} adjustments are too many for a step",
            logits_processing.len()
        );
        logits_processing.iter().try_for_each(|processing| processing.check(vocabulary))
    }

    fn check_snapshots(&self, config: &BackendConfig) -> Result<()> {
        let ordered = self.snapshots.is_sorted_by(|a, b| (a.sequence, a.rows) < (b.sequence, b.rows));
        ensure!(ordered, "snapshots must be in rising order");
        for (index, snapshot) in self.snapshots.iter().enumerate() {
            let Snapshot { sequence, rows, slot } = *snapshot;
            let within = self
                .sequences
                .get(sequence)
                .is_some_and(|s| (1..=s.rows).contains(&rows) && s.rows > 1 && rows % s.snapshot_stride() == 0);
            let shared = self.sequences.iter().any(|s| s.state_from == slot || s.state_to == slot)
                || self.snapshots[..index].iter().any(|other| other.slot == slot);
            let fits = within && (slot as usize) < config.state_slots && !shared;
            ensure!(fits, "{snapshot:?} is out of range, or shares its slot");
        }
        Ok(())
    }
}

/// The noise that [`Sampling`] adds. It depends on nothing else, so a request resumes anywhere with the same samples.
pub fn gumbel(seed: u64, position: usize, id: u32) -> f32 {
    fn mix(mut x: u64) -> u64 {
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }
    let counter = (position as u64) << 32 | u64::from(id);
    let bits = mix(mix(seed).wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    // Winners have a uniform close to 1, so it is computed as 1 − u, where f32 is finest.
    let u = (((bits >> 32) as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94);
    -(-(-u).ln_1p()).ln()
}
