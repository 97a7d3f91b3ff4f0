//! Fills a script with inputs, and has the reference say what must come of them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use half::bf16;
use spillway_ir::{
    Access, Attention, Backend, Batch, Buf, HyperLinear, HyperPre, LogitAdjustment, LogitsProcessing, MAX_TOP_LOGPROBS,
    Moe, Noise, Op, PAGE_TOKENS, Precision, Program, Result, Sample, SampleRequest, Sampling, Sequence, Token,
};

use super::Step;
use super::script::MAX_SEQUENCES;
use crate::reference::{Logits, rank, ranked_experts, router_logits};

/// What a program takes from its caller and leaves behind.
pub struct Ports {
    pub inputs: Vec<Buf>,
    /// Each with whether it is added to, not replaced.
    pub outputs: Vec<(Buf, bool)>,
}

impl Ports {
    /// A program from `Embed` to `Sample` has none.
    pub fn of(program: &Program) -> Self {
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for op in program.ops.iter().filter(|_| !program.is_whole()) {
            let operands = op.operands();
            for operand in operands.iter().filter(|operand| matches!(operand.access, Access::Read | Access::Drain)) {
                if outputs.iter().all(|&(written, _)| written != operand.buf) {
                    inputs.push(operand.buf);
                }
            }
            let written = operands.iter().filter(|operand| operand.access.writes());
            outputs.extend(written.map(|operand| (operand.buf, operand.access == Access::Accumulate)));
        }
        Self { inputs, outputs }
    }
}

pub struct CaseBuilder<'a> {
    pub program: &'a Program,
    pub reference: Box<dyn Backend>,
    pub noise: Noise,
    /// See [`Coverage::outliers`](super::Coverage::outliers).
    pub outliers: bool,
    /// For a lone sparse attention op, room for the keys of its indexer.
    pub index_keys: Vec<f32>,
}

impl<'a> CaseBuilder<'a> {
    /// Runs every step on the reference.
    pub fn in_order(mut self, script: Vec<Batch>) -> Result<Vec<Step>> {
        let mut batches: Vec<Batch> = script.into_iter().map(|outline| self.batch(outline)).collect();
        if self.program.is_whole()
            && let [.., first, second] = &mut batches[..]
        {
            self.chain(first, second);
        }
        batches.into_iter().map(|batch| self.step(batch)).collect()
    }

    /// For an op that treats rows alike: runs `distinct` rows on the reference, and deals them out to every step.
    pub fn pooled(mut self, script: Vec<Batch>, distinct: usize) -> Result<Vec<Step>> {
        let pages = (0..distinct.div_ceil(PAGE_TOKENS) as u32).collect();
        let sequences = vec![Sequence { rows: distinct, position: 0, pages, ..Sequence::default() }];
        let mut batch = self.batch(Batch { sequences, ..Batch::default() });
        batch.sample_requests = self
            .program
            .sampler()
            .map_or(Vec::new(), |op| (0..distinct).map(|row| self.sample_request(op, row)).collect());
        let pool = self.step(batch)?;
        let mut next_row = 0;
        let distribute = |outline| {
            let batch = self.batch(outline);
            let rows: Vec<usize> = (next_row..next_row + batch.tokens.len()).map(|row| row % distinct).collect();
            // No row of a step gets what it had in the step before.
            next_row += 1 + self.noise.below(distinct - 1);
            let take_rows = |values: &Vec<f32>| {
                let width = values.len() / distinct;
                rows.iter().map(|row| &values[row * width..][..width]).collect::<Vec<_>>().concat()
            };
            let gather = |buffers: &[Vec<f32>]| buffers.iter().map(take_rows).collect();
            let logits = batch
                .sample_requests
                .iter()
                .map(|sample_request| pool.logits[rows[sample_request.row]].clone())
                .collect();
            Step { input: gather(&pool.input), before: gather(&pool.before), after: gather(&pool.after), logits, batch }
        };
        Ok(script.into_iter().map(distribute).collect())
    }

    fn step(&mut self, batch: Batch) -> Result<Step> {
        let (ports, rows) = (Ports::of(self.program), batch.tokens.len());
        let mut input: Vec<Vec<f32>> =
            ports.inputs.iter().map(|&buf| (0..rows).flat_map(|_| self.input_row(buf)).collect()).collect();
        input.iter_mut().for_each(|input| super::fp8_ties::avoid(self.program, &batch, input, &mut self.noise));
        input.iter_mut().for_each(|input| self.settle_close_calls(&batch, input));
        super::selection::prepare(self.program, &batch, &mut input, &mut self.index_keys, &mut self.noise);
        let before =
            ports.outputs.iter().map(|&(buf, _)| (0..rows).flat_map(|_| self.row(buf, 1.0)).collect()).collect();
        let mut step = Step { batch, input, before, after: Vec::new(), logits: Vec::new() };
        step.launch(&ports, &mut *self.reference)?;
        self.reference.collect()?;
        step.after = step.read(&ports, &mut *self.reference)?;
        if let Some(op) = self.program.sampler() {
            let hidden = self.reference.read(op.input, rows)?;
            let inputs: Vec<_> =
                step.batch.sample_requests.iter().map(|p| &hidden[p.row * op.head.cols..][..op.head.cols]).collect();
            step.logits = Logits::of(op, &inputs).into_iter().map(Arc::new).collect();
        }
        Ok(step)
    }

    /// Generates an indexer's queries again where the last group kept hardly leads the first one left out, since f32
    /// could then choose either. A tie at 0 is exact.
    fn settle_close_calls(&mut self, batch: &Batch, input: &mut [f32]) {
        let [Op::Attention(op @ Attention { indexer: Some(indexer), .. })] = &self.program.ops[..] else { return };
        for _ in 0..4 {
            let rows: Vec<&[f32]> = input.chunks(op.input_width()).collect();
            let (rankings, mut settled) = (rank(op, indexer, batch, &rows, &mut self.index_keys), true);
            let is_close = |ranking: &Vec<(usize, f64)>| match ranking.get(indexer.budget - 1..=indexer.budget) {
                // Products of either sign have the rounding of their terms.
                Some(&[(_, kept), (_, dropped)]) if indexer.by_head => kept - dropped < 2e-6 * indexer.dim as f64,
                Some(&[(_, kept), (_, dropped)]) => kept > 0.0 && kept - dropped < 2e-6 * ranking[0].1,
                _ => false,
            };
            for (row, rankings) in input.chunks_mut(op.input_width()).zip(rankings) {
                if rankings.iter().any(is_close) {
                    row[op.index_start()..][..indexer.heads * indexer.dim].fill_with(|| self.noise.normal());
                    settled = false;
                }
            }
            if settled {
                return;
            }
        }
    }

    fn row(&mut self, buf: Buf, deviation: f32) -> Vec<f32> {
        let buffer = self.program.buffers[buf.0];
        let round = |x: f32| if buffer.precision == Precision::Bf16 { bf16::from_f32(x).to_f32() } else { x };
        (0..buffer.width).map(|_| round(deviation * self.noise.normal())).collect()
    }

    /// A power of two, which keeps a bf16 value exact.
    fn magnitude(&mut self, exponents: Range<i32>) -> f32 {
        2f32.powi(exponents.start + self.noise.below(exponents.len()) as i32)
    }

    fn input_row(&mut self, buf: Buf) -> Vec<f32> {
        match &self.program.ops[0] {
            // Tiny queries meet huge keys, so that scores keep their size.
            Op::Attention(op) if self.outliers => {
                let sizes = [
                    (op.query_width(), 2f32.powi(-24)),
                    (op.kv.heads * op.kv.key_dim, 2f32.powi(24)),
                    (op.kv.heads * op.kv.value_dim, self.magnitude(14..24)),
                ];
                let factors = sizes.into_iter().flat_map(|(width, size)| std::iter::repeat_n(size, width));
                self.row(buf, 1.0).into_iter().zip(factors).map(|(value, factor)| value * factor).collect()
            }
            // An outlier may come after any number of ordinary columns.
            _ if self.outliers => {
                let size = self.magnitude(-24..24);
                let mut row = self.row(buf, size);
                let column = self.noise.below(row.len());
                row[column] *= self.magnitude(0..12);
                row
            }
            // From rows where eps decides to rows whose squares overflow an f16.
            Op::Norm(_) => {
                let deviation = 10f32.powi(self.noise.below(7) as i32 - 3);
                self.row(buf, deviation)
            }
            // Streams of very different sizes, the smallest of which eps decides.
            &(Op::HyperPre(HyperPre { streams, .. }) | Op::HyperLinear(HyperLinear { streams, .. })) => {
                let mut row = self.row(buf, 1.0);
                let width = row.len() / streams;
                for stream in row.chunks_mut(width) {
                    let size = 10f32.powi(self.noise.below(6) as i32 - 3);
                    stream.iter_mut().for_each(|value| *value *= size);
                }
                row
            }
            Op::Moe(op) if buf == op.routed_by() => {
                let mut row = self.row(buf, 1.0);
                for _ in 0..8 {
                    if routes_clearly(op, &row) {
                        break;
                    }
                    row = self.row(buf, 1.0);
                }
                row
            }
            _ => self.row(buf, 1.0),
        }
    }

    fn batch(&mut self, Batch { sequences, snapshots, .. }: Batch) -> Batch {
        let ids = match self.program.ops.first() {
            Some(Op::Ngram(op)) => op.boundary as usize + 3,
            first => first.and_then(Op::table).map_or(1, |table| table.rows),
        };
        let mut batch = Batch::default();
        for sequence in &sequences {
            // Some chunks are echoed, so that there are more sample requests than sequences, and some get no sample
            // request at all.
            let requested = match sequence.rows {
                1 => 1,
                rows if rows == 2 || sequences.len() == 1 => 0,
                rows => rows.min(24),
            };
            batch.tokens.extend((0..sequence.rows).map(|_| Token::Id(self.noise.below(ids) as u32)));
            for row in batch.tokens.len() - requested..batch.tokens.len() {
                batch.sample_requests.extend(self.program.sampler().map(|op| self.sample_request(op, row)));
            }
        }
        for sample_request in (1..batch.sample_requests.len()).step_by(3).take(MAX_SEQUENCES) {
            batch.logits_processing.extend(self.program.sampler().map(|op| self.processing(op, sample_request)));
        }
        let drafting = match &self.program.ops[..] {
            [Op::Attention(op)] => op.drafts,
            [Op::LatentAttention(op)] => op.drafts,
            _ => false,
        };
        let mut batch = Batch { drafting, sequences, snapshots, ..batch };
        for op in &self.program.ops {
            if let Op::ImageEmbed(op) = op {
                let count = batch.image_row_indices().count() * op.width;
                batch.image_rows.resize(batch.image_rows.len().max(op.part + 1), Vec::new());
                batch.image_rows[op.part] = (0..count).map(|_| self.noise.normal()).collect();
            }
        }
        batch
    }

    /// Each of the three changes, alone and with the others. A mask allows one id, a few, or half.
    fn processing(&mut self, op: &Sample, sample_request: usize) -> LogitsProcessing {
        let (ids, noise) = (op.vocabulary, &mut self.noise);
        let stride = 1 + ids / 2000 + noise.below(3);
        let adjusted = (noise.below(stride)..ids * noise.below(2)).step_by(stride);
        let adjustments = adjusted.map(|id| LogitAdjustment {
            id: id as u32,
            penalty: [1.0, 1.3, 0.8][id % 3],
            bias: noise.normal(),
        });
        let adjustments = adjustments.collect();
        let allowed = [None, Some(0), Some(ids / 5), Some(1)][noise.below(4)].map(|gap| {
            let mut mask = vec![0; ids.div_ceil(32)];
            let (first, step) = if gap == 0 { (noise.below(ids), ids) } else { (0, gap + 1) };
            (first..ids).step_by(step).for_each(|id| mask[id / 32] |= 1 << (id % 32));
            mask
        });
        LogitsProcessing { sample_request, adjustments, allowed, min_p: [0.0, 0.3][noise.below(2)] }
    }

    fn sample_request(&mut self, op: &Sample, row: usize) -> SampleRequest {
        let kind = self.noise.below(8);
        let (temperature, top_k, top_p) = [
            (0.0, 0, 1.0),
            (1.0, 0, 1.0),
            (4.0, 3, 1.0),
            (0.8, 0, 0.6),
            (2.5, 20, 0.5),
            (0.0, 0, 1.0),
            (1.5, 1 << 30, 0.95),
            (3.0, 0, 1e-4),
        ][kind];
        SampleRequest {
            row,
            sampling: Sampling { temperature, top_k, top_p, seed: self.noise.seed() },
            forced: (kind == 5).then(|| self.noise.below(op.head.rows) as u32),
            token_slot: None,
            top_logprobs: [0, 0, 1, 5, MAX_TOP_LOGPROBS][self.noise.below(5)],
        }
    }

    /// Has the second step take its tokens from the last-token slots that the first one samples into.
    fn chain(&mut self, first: &mut Batch, second: &mut Batch) {
        first.logits_processing.iter_mut().for_each(|processing| processing.min_p = 0.0);
        let token_slots = self.noise.shuffled(first.sample_requests.len());
        for ((sample_request, token), token_slot) in
            first.sample_requests.iter_mut().zip(second.tokens.iter_mut().rev()).zip(token_slots)
        {
            // So hot that the noise alone decides, and no near tie sends the two devices different ways.
            let sampling = Sampling { temperature: 1e4, top_k: 0, top_p: 1.0, ..sample_request.sampling };
            *sample_request = SampleRequest { sampling, forced: None, token_slot: Some(token_slot), ..*sample_request };
            *token = Token::Slot(token_slot);
        }
    }
}

/// Whether the last expert chosen leads the first one left out by more than rounding could undo.
fn routes_clearly(op: &Moe, row: &[f32]) -> bool {
    let mut logits = Vec::from_iter(router_logits(&op.router, &[row]).remove(0).into_iter().map(f64::from));
    let size = (logits.iter().map(|logit| logit * logit).sum::<f64>() / logits.len() as f64).sqrt();
    let chosen =
        |logits: &[f64]| BTreeSet::from_iter(ranked_experts(&op.router, logits).into_iter().take(op.router.top_k));
    let before = chosen(&logits);
    for (expert, logit) in logits.iter_mut().enumerate() {
        *logit += 0.0075 * if before.contains(&expert) { -size } else { size };
    }
    chosen(&logits) == before
}
