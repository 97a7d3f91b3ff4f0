//! Paged attention: FlashAttention for prefill, and split-KV (flash decoding) for decode.

use std::f32::consts::LOG2_E;

use spillway_ir::{self as model, CacheDtype, PAGE_TOKENS, Result};

use super::flash_prefill::{FlashPrefill, flash_shared, flash_spec};
use super::flash_wide::{self, MAX_NARROW_DIM};
use super::indexer::Indexer;
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::AttentionArgs;
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

const MAX_SPLITS: usize = 128;
/// The rows of short sequences whose partial results are held at once, and the splits of each in a deterministic
/// config.
pub const ROUND: usize = 64;
const FIXED_SPLITS: usize = 64;
/// The partial results of a head that long sequences may leave, and the fewest pages that a split of theirs takes.
const PREFILL_RECORDS: usize = 2048;
const SPLIT_PAGES: usize = 2;

impl GpuOp for model::Attention {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_attention(target, &[Variant::Warpgroup, Variant::Tensor])
    }

    fn unsuited(&self) -> Option<String> {
        let (dims, group) = (self.kv.key_dim, self.heads / self.kv.heads.max(1));
        let fits = dims % 16 == 0 && dims <= MAX_NARROW_DIM || flash_wide::takes(dims) && self.indexer.is_none();
        (!fits || group > 16).then(|| {
            format!(
                "needs heads of a multiple of 16 up to 256, or dense ones of a multiple of 64 up to 512, in groups of at \
                 most 16, not of {dims} in groups of {group}"
            )
        })
    }

    fn unsupported(&self) -> Option<String> {
        let model::KvHeads { key_dim, value_dim, .. } = self.kv;
        (key_dim != value_dim).then(|| {
            format!("the GPU's attention kernels need keys and values of one size, not {key_dim} and {value_dim}")
        })
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Attention::new(to.b, to.variant, self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}

/// A kernel that reads or writes the KV cache, for the cache's type.
pub fn for_cache(spec: Spec, dtype: CacheDtype) -> Spec {
    if dtype == CacheDtype::Fp8 { spec.define("KV_FP8", true) } else { spec }
}

/// Split-KV: the blocks that share a one-token sequence's pages, so that a few sequences still fill the device.
fn splits(multiprocessors: usize, kv_heads: usize, sequences: usize) -> usize {
    (2 * multiprocessors / (kv_heads * sequences)).clamp(1, MAX_SPLITS)
}

/// The kernels that take each row on its own. Pairs are over a row's pages, and over the groups that an indexer chose.
enum Kernels {
    Portable(Kernel),
    Simt { kernels: [Kernel; 2], merge: Kernel },
    Flash { kernels: [Kernel; 2], shared: usize, merge: Kernel },
}

pub struct Attention {
    /// For a QK norm that spans all heads.
    norm_factors: Option<Kernel>,
    prepare: Kernel,
    indexer: Option<Indexer>,
    kernels: Kernels,
    prefill: Option<FlashPrefill>,
    args: AttentionArgs,
    multiprocessors: usize,
    deterministic: bool,
    cache_group: usize,
}

impl Attention {
    pub fn new(b: &mut Builder, variant: Variant, op: &model::Attention) -> Self {
        let multiprocessors = b.target.multiprocessors;
        let deterministic = b.config.deterministic;
        let prefill_records = PREFILL_RECORDS.min(b.config.max_num_batched_tokens * b.config.pages / SPLIT_PAGES);
        let usual = ROUND.max(2 * multiprocessors / op.kv.heads).max(prefill_records);
        let records = op.heads * if deterministic { ROUND * FIXED_SPLITS } else { usual };
        let (query_norm, key_norm) =
            op.qk_norm.as_ref().map(|norm| (b.vector(&norm.query), b.vector(&norm.key))).unwrap_or_default();
        let sinks = op.sinks.as_ref().map(|sinks| sinks.iter().map(|sink| sink * LOG2_E).collect());
        let across_heads = op.qk_norm.as_ref().is_some_and(|norm| norm.across_heads);
        let args = AttentionArgs {
            input: b.buffer(op.input),
            query_norm,
            key_norm,
            norm_factors: if across_heads { b.scratch_rows(2) } else { Ptr::default() },
            frequencies: b.vector(&op.rope.frequencies),
            axes: if op.images.axes.is_empty() { Ptr::default() } else { b.constants(&op.images.axes) },
            bidirectional: op.images.bidirectional.into(),
            sinks: sinks.map(|sinks| b.vector(&sinks)).unwrap_or_default(),
            window: op.window.unwrap_or(usize::MAX).min(1 << 31) as u32,
            drafts: op.drafts.into(),
            group: op.indexer.as_ref().map_or(0, |indexer| indexer.group as u32),
            budget: op.indexer.as_ref().map_or(0, |indexer| indexer.budget as u32),
            by_head: op.indexer.as_ref().is_some_and(|indexer| indexer.by_head).into(),
            queries: b.scratch_rows(op.heads * op.kv.key_dim),
            partials: b.scratch(records * (op.kv.key_dim + 2)),
            out: b.buffer(op.out),
            page_offset: b.page_part(op.window, op.kv_dtype.bytes() * PAGE_TOKENS * op.kv.width()),
            cached_bytes: op.kv_dtype.bytes() as u32,
            input_width: op.input_width() as u32,
            heads: op.heads as u32,
            kv_heads: op.kv.heads as u32,
            head_dim: op.kv.key_dim as u32,
            gated: op.output_gate.is_some().into(),
            query_stride: op.query_stride() as u32,
            gate_start: op.gate_start(0).unwrap_or(0) as u32,
            key_start: op.query_width() as u32,
            value_start: op.value_start() as u32,
            normalizes_values: op.qk_norm.as_ref().is_some_and(|norm| norm.values).into(),
            temperature_period: op.temperature.map_or(1, |temperature| temperature.period as u32),
            temperature_beta: op.temperature.map_or(0.0, |temperature| temperature.beta),
            rotated_pairs: op.rope.frequencies.len() as u32,
            eps: op.qk_norm.as_ref().map_or(0.0, |norm| norm.eps),
            rotary_scale: op.rope.scale,
            scale: op.scale * LOG2_E,
            ..AttentionArgs::default()
        };
        let indexer = op.indexer.as_ref().map(|indexer| Indexer::new(b, variant.is_fast(), indexer));
        let (groups, merge) = ([0, args.group as usize], Spec::new("attention/split_kv_merge.cu"));
        let is_wide = op.kv.key_dim > MAX_NARROW_DIM;
        let typed = |spec| for_cache(spec, op.kv_dtype);
        let kernels = match variant {
            Variant::Portable => Kernels::Portable(b.kernel(typed(Spec::new("attention/attention_portable.cu")))),
            Variant::Warpgroup | Variant::Tensor if is_wide => {
                let (spec, shared) = flash_wide::decode(op.kv.key_dim);
                Kernels::Flash { kernels: [b.kernel(typed(spec)); 2], shared, merge: b.kernel(merge) }
            }
            Variant::Warpgroup | Variant::Tensor => Kernels::Flash {
                kernels: groups
                    .map(|group| b.kernel(typed(flash_spec(op.kv.key_dim, 4, true, group).define("PARTIAL", false)))),
                shared: flash_shared(16, op.kv.key_dim),
                merge: b.kernel(merge),
            },
            _ => {
                let spec = Spec::new("attention/attention_simt.cu").define("DIM", op.kv.key_dim);
                let spec = typed(spec.define("HEADS", op.heads / op.kv.heads));
                let kernels = groups.map(|group| b.kernel(spec.clone().define("GROUP", group)));
                Kernels::Simt { kernels, merge: b.kernel(merge) }
            }
        };
        let prefill =
            if is_wide { flash_wide::prefill } else { FlashPrefill::new }(b, variant, op.kv.key_dim, op.kv_dtype);
        let norm_factors = across_heads.then(|| b.kernel(Spec::new("attention/qk_norm_factors.cu")));
        let prepare = b.kernel(typed(Spec::new("attention/rope_kv_write.cu")));
        let cache_group = b.cache_group(op.window);
        Self { norm_factors, prepare, indexer, kernels, prefill, args, multiprocessors, deterministic, cache_group }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let step = &step.in_cache_group(self.cache_group);
        let args =
            AttentionArgs { rows: step.row_table, sequences: step.sequence_table, pages: step.page_table, ..self.args };
        let [heads, kv_heads, dims] = [args.heads, args.kv_heads, args.head_dim].map(|size| size as usize);
        let rounds = |rows: usize| (0..rows).step_by(ROUND).map(move |first| (first, ROUND.min(rows - first)));
        if let Some(kernel) = self.norm_factors {
            queue.launch(kernel, LaunchConfig::new([step.tokens, 2, 1], 512, 0), &args)?;
        }
        queue.launch(
            self.prepare,
            LaunchConfig::new([step.tokens, (heads + 2 * kv_heads).div_ceil(4), 1], 128, 0),
            &args,
        )?;
        if let Some(indexer) = &self.indexer {
            indexer.prepare(queue, args, step.tokens)?;
            // A step with a long sequence has no graph, so it may take the dense way while that is exact.
            if step.prefills == 0 || step.furthest > indexer.reach {
                return rounds(step.tokens).try_for_each(|(first, count)| {
                    let args = indexer.choose(queue, args, first, count)?;
                    self.launch_decode(queue, args, count)
                });
            }
        }
        if args.drafts != 0 && !step.drafting {
            return Ok(());
        }
        let (Some(prefill), Kernels::Simt { merge, .. } | Kernels::Flash { merge, .. }) = (self.prefill, &self.kernels)
        else {
            return self.launch_decode(queue, args, step.tokens);
        };
        for (first, count) in rounds(step.decode_rows) {
            let entries = AttentionArgs { sequences: args.sequences.at(first), decode_rows: count as u32, ..args };
            self.launch_decode(queue, entries, count)?;
        }
        if step.prefills == 0 {
            return Ok(());
        }
        let blocks = (step.longest * heads / kv_heads).div_ceil(prefill.rows);
        // A few rows on a long cached prefix would leave most of the device idle.
        let pages = if args.window < 1 << 31 || args.bidirectional != 0 { 0 } else { step.min_cached / PAGE_TOKENS };
        let idle = self.multiprocessors / (blocks * kv_heads * step.prefills);
        let splits = idle.min(pages / SPLIT_PAGES).min(PREFILL_RECORDS / step.tokens).max(1);
        let args = AttentionArgs { sequences: step.prefill_table(), splits: splits as u32, ..args };
        let shape = LaunchConfig::new([blocks, kv_heads * splits, step.prefills], prefill.threads, prefill.shared);
        queue.launch(prefill.kernels[usize::from(splits > 1)], shape, &args)?;
        if splits == 1 {
            return Ok(());
        }
        let args = AttentionArgs { sequences: Ptr::default(), decode_rows: step.decode_rows as u32, ..args };
        queue.launch(*merge, LaunchConfig::new([dims.div_ceil(32), heads, step.tokens], 128, 0), &args)
    }

    /// Runs `count` rows, each on its own. Flash kernels take at most [`ROUND`].
    fn launch_decode(&self, queue: &mut Queue, args: AttentionArgs, count: usize) -> Result<()> {
        let [heads, kv_heads, dims] = [args.heads, args.kv_heads, args.head_dim].map(|size| size as usize);
        let merge_config =
            |splits: usize| LaunchConfig::new([dims.div_ceil(32), heads, count], 32 * splits.div_ceil(4).min(16), 0);
        match self.kernels {
            Kernels::Portable(kernel) => {
                queue.launch(kernel, LaunchConfig::new([count, heads, 1], PAGE_TOKENS, 8 * dims), &args)
            }
            Kernels::Simt { kernels, merge } => {
                let chosen = args.chosen != Ptr::default();
                // More rows than a round fill the device as they are.
                let whole = self.deterministic || count > ROUND;
                let splits = if whole { 1 } else { splits(self.multiprocessors, kv_heads, count) };
                let args = AttentionArgs { splits: splits as u32, ..args };
                queue.launch(
                    kernels[usize::from(chosen)],
                    LaunchConfig::new([count, kv_heads, splits], 4 * PAGE_TOKENS, 0),
                    &args,
                )?;
                if splits == 1 {
                    return Ok(());
                }
                let sequences = if chosen || args.decode_rows > 0 { args.sequences } else { Ptr::default() };
                let args = AttentionArgs { sequences, ..args };
                queue.launch(merge, merge_config(splits), &args)
            }
            Kernels::Flash { kernels, shared, merge } => {
                let splits =
                    if self.deterministic { FIXED_SPLITS } else { splits(self.multiprocessors, kv_heads, count) };
                let splits =
                    self.indexer.as_ref().map_or(splits, |indexer| splits.min(indexer.reach.div_ceil(PAGE_TOKENS)));
                let kernel = kernels[usize::from(args.chosen != Ptr::default())];
                let args = AttentionArgs { splits: splits as u32, ..args };
                queue.launch(kernel, LaunchConfig::new([splits, kv_heads, count], 128, shared), &args)?;
                queue.launch(merge, merge_config(splits), &args)
            }
        }
    }
}
