//! The token indexer of DSA: its scores, and their top-k.

use spillway_ir::{PAGE_TOKENS, TokenIndexer};

use super::latent_attention::{cache_args, with_tables};
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{AttentionArgs, TokenIndexArgs};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::queue::LaunchConfig;

/// The rows whose scores are held at once, which are enough for the top-k to fill the device.
const ROUND: usize = 128;
/// Rows in a block of the scoring kernels, and the warps that keep a multiprocessor busy.
const SCORE_ROWS: usize = 8;
const BUSY_WARPS: usize = 16;

impl GpuOp for TokenIndexer {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        if target.amd.is_some() { &[] } else { &[Variant::Tensor] }
    }

    fn unsuited(&self) -> Option<String> {
        let (heads, dim) = (self.heads, self.dim());
        (!heads.is_multiple_of(16) || !dim.is_multiple_of(32) || heads * dim > 64 * 128)
            .then(|| format!("needs a multiple of 16 heads of a multiple of 32, up to 64 of 128, not {heads} of {dim}"))
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let (b, heads, dim) = (&mut *to.b, self.heads, self.dim());
        let (pages, multiprocessors) = (b.config.pages.min(u32::MAX as usize / PAGE_TOKENS), b.target.multiprocessors);
        let args = TokenIndexArgs {
            attention: AttentionArgs {
                input: b.buffer(self.queries),
                key_norm: b.vector(&self.weight),
                queries: b.scratch_rows(heads * dim),
                heads: heads as u32,
                head_dim: dim as u32,
                budget: self.budget as u32,
                eps: self.eps,
                ..cache_args(b, &self.rope, dim)
            },
            keys: b.buffer(self.keys),
            bias: b.vector(&self.bias),
            scores: b.scratch(ROUND * pages * PAGE_TOKENS),
            chosen: b.buffer(self.out),
            max_tokens: (pages * PAGE_TOKENS) as u32,
            interleaved: self.rope.interleaved.into(),
            count: 0,
        };
        let score = match to.variant {
            Variant::Portable => Spec::new("attention/token_indexer_score_portable.cu"),
            _ => Spec::new("attention/token_indexer_score.cu").define("HEADS", heads).define("DIM", dim),
        };
        let prepare = b.kernel(Spec::new("attention/token_indexer_prepare.cu"));
        let (score, choose) = (b.kernel(score), b.kernel(Spec::new("attention/token_indexer_top_k.cu")));
        Box::new(move |queue, step, _| {
            let args = TokenIndexArgs { attention: with_tables(args.attention, step), ..args };
            queue.launch(prepare, LaunchConfig::new([step.tokens, (heads + 1).div_ceil(4), 1], 128, 0), &args)?;
            for first in (0..step.tokens).step_by(ROUND) {
                let count = ROUND.min(step.tokens - first);
                let attention = AttentionArgs { first_row: first as u32, ..args.attention };
                let (args, rows) = (TokenIndexArgs { attention, count: count as u32, ..args }, count.min(SCORE_ROWS));
                // The grid cannot depend on the context, but need not be wider than the whole cache.
                let stripes = (BUSY_WARPS * multiprocessors / count.max(2)).clamp(1, pages.max(1));
                queue.launch(score, LaunchConfig::new([stripes, count.div_ceil(rows), 1], 32 * rows, 0), &args)?;
                queue.launch(choose, LaunchConfig::new([count, 1, 1], 512, 0), &args)?;
            }
            Ok(())
        })
    }
}
