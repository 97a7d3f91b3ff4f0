//! Absorbed MLA: FlashAttention over the cache of latents, with split-KV for decode.

use std::f32::consts::LOG2_E;

use spillway_ir::{self as model, PAGE_TOKENS, PairedRope, Result};

use super::attention::ROUND;
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{AttentionArgs, LATENT_HEADS, LATENT_WARPS, LatentArgs};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

/// The widest latent and cache entry whose slices a warp's registers hold.
const MAX_RANK: usize = 512;
const MAX_WIDTH: usize = 576;
/// The widest entry that the portable kernel has shared memory for.
const MAX_PORTABLE_WIDTH: usize = 704;
/// The warps that share 16 rows, where a block has few rows and where it has many.
const FEW_ROWS_SLICES: usize = 4;
const MANY_ROWS_SLICES: usize = 2;
/// The partial results of a head that are held at once. Each is as wide as a latent.
const RECORDS: usize = 4 * ROUND;
const MAX_SPLITS: usize = 128;
/// Those of every row in a deterministic config.
const FIXED_SPLITS: usize = RECORDS / ROUND;

impl GpuOp for model::LatentAttention {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        if target.amd.is_some() { &[] } else { &[Variant::Tensor] }
    }

    fn unsuited(&self) -> Option<String> {
        let (rank, width) = (self.rank(), self.entry_width());
        let fits = rank.is_multiple_of(64) && width.is_multiple_of(64) && rank <= MAX_RANK && width <= MAX_WIDTH;
        (!fits).then(|| {
            format!(
                "needs latents and rotary keys of multiples of 64, up to 512 and 64, not {rank} and {}",
                width - rank
            )
        })
    }

    fn unsupported(&self) -> Option<String> {
        let width = self.entry_width();
        (width > MAX_PORTABLE_WIDTH).then(|| {
            format!("the GPU's MLA kernels take cache entries of up to {MAX_PORTABLE_WIDTH} values, not {width}")
        })
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = LatentAttention::new(to.b, to.variant, self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}

/// The arguments for RoPE, and for a part of each page that has `width` values a token.
pub fn cache_args(b: &mut Builder, paired: &PairedRope, width: usize) -> AttentionArgs {
    AttentionArgs {
        frequencies: b.vector(&paired.rope.frequencies),
        rotated_pairs: paired.rope.frequencies.len() as u32,
        rotary_scale: paired.rope.scale,
        page_offset: b.page_part(None, 2 * PAGE_TOKENS * width),
        ..AttentionArgs::default()
    }
}

pub fn with_tables(args: AttentionArgs, step: &Step) -> AttentionArgs {
    AttentionArgs { rows: step.row_table, sequences: step.sequence_table, pages: step.page_table, ..args }
}

/// A kernel whose blocks take `rows` (token, head) pairs.
#[derive(Clone, Copy)]
struct Tiled {
    kernel: Kernel,
    rows: usize,
    threads: usize,
    shared: usize,
}

impl Tiled {
    fn flash(b: &mut Builder, op: &model::LatentAttention, slices: usize) -> Self {
        let spec = Spec::new("attention/flash_latent.cu").define("DIM", op.rank() / slices);
        let kernel = b.kernel(spec.define("ENTRY", op.entry_width()).define("SLICES", slices));
        // Twice half a page of entries, and each warp's scores.
        let shared = PAGE_TOKENS * (2 * op.entry_width() + 16) + LATENT_WARPS * 16 * PAGE_TOKENS / 2 * size_of::<f32>();
        Self { kernel, rows: 16 * LATENT_WARPS / slices, threads: 32 * LATENT_WARPS, shared }
    }

    fn portable(b: &mut Builder, op: &model::LatentAttention) -> Self {
        let kernel = b.kernel(Spec::new("attention/latent_attention_portable.cu"));
        let shared = LATENT_HEADS * (op.entry_width() + op.rank()) * size_of::<f32>();
        Self { kernel, rows: LATENT_HEADS, threads: 32 * LATENT_HEADS, shared }
    }

    /// `count` sequences of up to `rows` tokens.
    fn launch(self, queue: &mut Queue, args: &LatentArgs, rows: usize, count: usize) -> Result<()> {
        let grid = [(rows * args.attention.heads as usize).div_ceil(self.rows), args.attention.splits as usize, count];
        queue.launch(self.kernel, LaunchConfig::new(grid, self.threads, self.shared), args)
    }
}

struct LatentAttention {
    prepare: Kernel,
    decode: Tiled,
    /// `None` for the portable variant, which takes a prompt's rows one by one.
    prefill: Option<Tiled>,
    merge: Kernel,
    args: LatentArgs,
    multiprocessors: usize,
    deterministic: bool,
}

impl LatentAttention {
    fn new(b: &mut Builder, variant: Variant, op: &model::LatentAttention) -> Self {
        let selection: Ptr<f32> = op.selection.map(|buf| b.buffer(buf)).unwrap_or_default();
        let attention = AttentionArgs {
            input: b.buffer(op.queries),
            key_norm: b.vector(&op.norm),
            queries: b.scratch_rows(op.heads * op.rope.dims()),
            partials: b.scratch(RECORDS * op.heads * (op.rank() + 2)),
            // The merge takes a selection as groups of one token.
            chosen: selection.cast(),
            group: 1,
            budget: op.budget as u32,
            out: b.buffer(op.out),
            heads: op.heads as u32,
            kv_heads: 1,
            head_dim: op.rank() as u32,
            query_stride: op.query_dim as u32,
            window: 1 << 31,
            drafts: op.drafts.into(),
            splits: 1,
            eps: op.eps,
            scale: op.scale * LOG2_E,
            ..cache_args(b, &op.rope, op.entry_width())
        };
        let (absorbed, latents, interleaved) =
            (b.buffer(op.absorbed), b.buffer(op.latents), op.rope.interleaved.into());
        Self {
            prepare: b.kernel(Spec::new("attention/latent_prepare.cu")),
            decode: if variant.is_fast() { Tiled::flash(b, op, FEW_ROWS_SLICES) } else { Tiled::portable(b, op) },
            prefill: variant.is_fast().then(|| Tiled::flash(b, op, MANY_ROWS_SLICES)),
            merge: b.kernel(Spec::new("attention/split_kv_merge.cu")),
            args: LatentArgs { attention, absorbed, latents, selection, interleaved, by_row: 0 },
            multiprocessors: b.target.multiprocessors,
            deterministic: b.config.deterministic,
        }
    }

    fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let all = with_tables(self.args.attention, step);
        let (args, heads) = (LatentArgs { attention: all, ..self.args }, all.heads as usize);
        queue.launch(self.prepare, LaunchConfig::new([step.tokens, (heads + 1).div_ceil(4), 1], 128, 0), &args)?;
        if all.drafts != 0 && !step.drafting {
            return Ok(());
        }
        let rounds = |rows: usize| (0..rows).step_by(ROUND).map(move |first| (first, ROUND.min(rows - first)));
        // A step with a long sequence has no graph, so it may take the dense way while that is exact.
        let is_sparse = args.selection != Ptr::default() && (step.prefills == 0 || step.furthest > all.budget as usize);
        if is_sparse && (step.prefills == 0 || step.tokens <= ROUND) {
            return rounds(step.tokens).try_for_each(|(first, count)| {
                let attention = AttentionArgs { first_row: first as u32, ..all };
                self.launch_decode(queue, LatentArgs { attention, by_row: 1, ..args }, count)
            });
        }
        if is_sparse {
            return self.prefill.unwrap_or(self.decode).launch(
                queue,
                &LatentArgs { by_row: 1, ..args },
                1,
                step.tokens,
            );
        }

        let all = AttentionArgs { chosen: Ptr::default(), ..all };
        let dense = |attention| LatentArgs { attention, selection: Ptr::default(), ..args };
        if step.prefills > 0 && self.prefill.is_none() {
            return self.decode.launch(queue, &LatentArgs { by_row: 1, ..dense(all) }, 1, step.tokens);
        }
        for (first, count) in rounds(step.decode_rows) {
            let entries = AttentionArgs { sequences: all.sequences.at(first), decode_rows: count as u32, ..all };
            self.launch_decode(queue, dense(entries), count)?;
        }
        let Some(prefill) = self.prefill.filter(|_| step.prefills > 0) else { return Ok(()) };
        // A few rows on a long cached prefix would leave most of the device idle.
        let idle = self.multiprocessors / ((step.longest * heads).div_ceil(prefill.rows) * step.prefills);
        let splits = idle.min(step.min_cached / PAGE_TOKENS / 2).min(RECORDS / step.tokens).max(1);
        let all = AttentionArgs { splits: splits as u32, ..all };
        prefill.launch(
            queue,
            &dense(AttentionArgs { sequences: step.prefill_table(), ..all }),
            step.longest,
            step.prefills,
        )?;
        let rows = AttentionArgs { sequences: Ptr::default(), decode_rows: step.decode_rows as u32, ..all };
        self.launch_merge(queue, rows, step.tokens)
    }

    /// Runs up to a [`ROUND`] of rows, each on its own.
    fn launch_decode(&self, queue: &mut Queue, args: LatentArgs, count: usize) -> Result<()> {
        let blocks = (args.attention.heads as usize).div_ceil(self.decode.rows) * count;
        let filling = (self.multiprocessors / blocks).clamp(1, MAX_SPLITS.min(RECORDS / count));
        let splits = if self.deterministic { FIXED_SPLITS } else { filling };
        let pages = if args.by_row != 0 { (args.attention.budget as usize).div_ceil(PAGE_TOKENS) } else { splits };
        let attention = AttentionArgs { splits: splits.min(pages) as u32, ..args.attention };
        self.decode.launch(queue, &LatentArgs { attention, ..args }, 1, count)?;
        self.launch_merge(queue, attention, count)
    }

    fn launch_merge(&self, queue: &mut Queue, args: AttentionArgs, rows: usize) -> Result<()> {
        if args.splits == 1 {
            return Ok(());
        }
        let grid = [(args.head_dim as usize).div_ceil(32), args.heads as usize, rows];
        queue.launch(self.merge, LaunchConfig::new(grid, 32 * (args.splits as usize).div_ceil(8).min(16), 0), &args)
    }
}
