//! The indexer of sparse attention: which groups of tokens each row attends to.

use spillway_ir::{self as model, PAGE_TOKENS, Result};

use super::attention::ROUND;
use super::hyper_connection::vectorized;
use crate::compile::abi::{AttentionArgs, IndexArgs};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// Rows in a block of `indexer_score.cu`, and the warps that keep a multiprocessor busy.
const SCORE_ROWS: usize = 8;
const BUSY_WARPS: usize = 16;

pub struct Indexer {
    prepare: Kernel,
    score: Kernel,
    choose: Kernel,
    args: IndexArgs,
    chosen: Ptr<u64>,
    choices: usize,
    eps: f32,
    multiprocessors: usize,
    /// The most tokens that a row attends to.
    pub reach: usize,
}

impl Indexer {
    pub fn new(b: &mut Builder, fast: bool, op: &model::Indexer) -> Self {
        let max_groups = b.config.pages.saturating_mul(PAGE_TOKENS).div_ceil(op.group).min(u32::MAX as usize);
        let args = IndexArgs {
            query_norm: b.vector(&op.norm.query),
            key_norm: b.vector(&op.norm.key),
            queries: b.scratch_rows(op.heads * op.dim),
            scores: b.scratch(ROUND * op.choices() * max_groups),
            page_offset: b.page_part(None, 4 * PAGE_TOKENS * op.dim),
            heads: op.heads as u32,
            dim: op.dim as u32,
            max_groups: max_groups as u32,
            ..IndexArgs::default()
        };
        let score = if fast {
            let file = if op.by_head { "attention/indexer_max_score.cu" } else { "attention/indexer_score.cu" };
            let spec = vectorized(file, fast, op.dim).define("HEADS", op.heads);
            spec.define("DIM", op.dim).define("GROUP", op.group)
        } else {
            Spec::new("attention/indexer_score_portable.cu")
        };
        Self {
            prepare: b.kernel(Spec::new("attention/indexer_prepare.cu")),
            score: b.kernel(score),
            choose: b.kernel(Spec::new("attention/indexer_top_k.cu")),
            args,
            chosen: b.scratch(ROUND * op.choices() * (op.budget + 1) * op.group / op.run()),
            choices: op.choices(),
            eps: op.norm.eps,
            multiprocessors: b.target.multiprocessors,
            reach: op.reach(),
        }
    }

    /// Readies the queries of all rows, and stores their keys.
    pub fn prepare(&self, queue: &mut Queue, attention: AttentionArgs, tokens: usize) -> Result<()> {
        let grid = [tokens, (self.args.heads as usize + 1).div_ceil(4), 1];
        let attention = AttentionArgs { eps: self.eps, ..attention };
        queue.launch(self.prepare, LaunchConfig::new(grid, 128, 0), &IndexArgs { attention, ..self.args })
    }

    /// Chooses for up to [`ROUND`] rows, and returns the arguments that have attention take those rows and groups.
    pub fn choose(&self, queue: &mut Queue, all: AttentionArgs, first: usize, count: usize) -> Result<AttentionArgs> {
        let attention = AttentionArgs { chosen: self.chosen, first_row: first as u32, ..all };
        let (args, rows) = (IndexArgs { attention, count: count as u32, ..self.args }, count.min(SCORE_ROWS));
        // The grid cannot depend on the context, but need not be wider than the whole cache.
        let pages = (args.max_groups as usize * all.group as usize).div_ceil(PAGE_TOKENS);
        let stripes = (BUSY_WARPS * self.multiprocessors / count.max(4)).clamp(1, pages.max(1));
        queue.launch(self.score, LaunchConfig::new([stripes, count.div_ceil(rows), 1], 32 * rows, 0), &args)?;
        queue.launch(self.choose, LaunchConfig::new([count, self.choices, 1], 512, 0), &args)?;
        Ok(attention)
    }
}
