//! Hyper-connections: the ops that read and write several residual streams.

use spillway_ir::{self as model, Format, Result};

use super::gemm::{self, Engine, Gemm, Output};
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{HyperPreArgs, HyperStreamArgs, Pdl};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::{Builder, Placed};
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// Beyond this many tokens, reading the streams once for every 16 rows of weights costs more than further launches.
const FUSED_TOKENS: usize = 32;
/// `TOKENS` and `PADDING` in `hyper_pre.cuh`.
const TILE_TOKENS: usize = 8;
const PADDING: usize = 32;
/// Bounds a block's warps, so that two fit a multiprocessor, and its shared memory.
const MAX_WARPS: usize = 12;
const MAX_SLICE: usize = 1280;

impl GpuOp for model::HyperPre {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_gemms(target)
    }

    fn unsuited(&self) -> Option<String> {
        let (streams, width, rank) = (self.streams, self.width(), self.down.rows);
        let odd = (streams > 8 || width % 128 != 0 || rank > 2048).then(|| {
            format!(
                "needs up to 8 streams of a multiple of 128 and a rank up to 2048, not {streams} of {width} and {rank}"
            )
        });
        odd.or_else(|| gemm::unsuited([&self.down, &self.up]))
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        lower_hyper_pre(to, None, self)
    }
}

/// `post` is the op before it, if that is fused into its kernels.
pub fn lower_hyper_pre(to: &mut Lowering, post: Option<&model::HyperPost>, op: &model::HyperPre) -> Launcher {
    let op = HyperPre::new(to.b, to.variant.engine(), post, op);
    Box::new(move |queue, step, _| op.launch(queue, step.tokens))
}

impl GpuOp for model::HyperPost {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let args = hyper_post_args(to.b, self);
        let op = Streams::new(to.b, to.variant.is_fast(), self.streams, args);
        Box::new(move |queue, step, _| op.launch(queue, step.tokens))
    }
}

impl GpuOp for model::HyperLinear {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_gemms(target)
    }

    fn unsuited(&self) -> Option<String> {
        gemm::unsuited([&self.weights])
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = HyperLinear::new(to.b, to.variant.engine(), self);
        Box::new(move |queue, step, _| op.launch(queue, step.tokens))
    }
}

/// For a kernel that takes four values at a time where it can.
pub fn vectorized(file: &'static str, fast: bool, width: usize) -> Spec {
    Spec::new(file).define("VECTOR", if fast && width.is_multiple_of(4) { 4usize } else { 1 })
}

/// A hyper-connection post, a stream norm, or one after the other.
pub struct Streams(Kernel, HyperStreamArgs);

impl Streams {
    fn new(b: &mut Builder, fast: bool, count: usize, args: HyperStreamArgs) -> Self {
        Self(
            b.kernel(
                vectorized("hyper_connection/hyper_post_norm.cu", fast, args.width as usize).define("STREAMS", count),
            ),
            args,
        )
    }

    pub fn launch(&self, queue: &mut Queue, tokens: usize) -> Result<()> {
        queue.launch(self.0, LaunchConfig::new([tokens, 1, 1], token_threads(&self.1), 0), &self.1)
    }
}

fn token_threads(args: &HyperStreamArgs) -> usize {
    (args.width as usize).div_ceil(4).next_multiple_of(32).min(256)
}

fn hyper_post_args(b: &Builder, op: &model::HyperPost) -> HyperStreamArgs {
    HyperStreamArgs {
        streams: b.buffer(op.out),
        result: b.buffer(op.input),
        gates: op.gates.map(|gates| b.buffer(gates)).unwrap_or_default(),
        width: op.width as u32,
        ..HyperStreamArgs::default()
    }
}

pub struct HyperLinear {
    norm: Streams,
    gemm: Gemm,
    count: usize,
}

impl HyperLinear {
    pub fn new(b: &mut Builder, engine: Engine, op: &model::HyperLinear) -> Self {
        let args = HyperStreamArgs {
            streams: b.buffer(op.input),
            norm: b.vector(&op.norm),
            normed: b.scratch_rows(op.norm.len()),
            width: op.weights.cols as u32,
            eps: op.eps,
            ..HyperStreamArgs::default()
        };
        let (weights, out) = (b.matrix(&op.weights), Output::added(b.buffer(op.out), op.weights.rows, 1.0));
        Self {
            norm: Streams::new(b, engine != Engine::Portable, op.streams, args),
            gemm: Gemm::new(b, engine, weights, None, args.normed, out),
            count: op.streams,
        }
    }

    pub fn launch(&self, queue: &mut Queue, tokens: usize) -> Result<()> {
        self.norm.launch(queue, tokens)?;
        self.gemm.dense(queue, tokens * self.count, Pdl::PrefetchWeights)
    }
}

/// The two kernels of `hyper_pre.cuh`, each with its shape for one tile of tokens.
struct Fused([(Kernel, LaunchConfig); 2]);

impl Fused {
    fn new(b: &mut Builder, op: &model::HyperPre, slice: usize) -> Self {
        let (streams, rank, slices) = (op.streams, op.down.rows, op.width().div_ceil(slice));
        let mut kernel = |file, format: Format, warps: usize, grid: [usize; 2], staged: usize| {
            let spec = Spec::new(file).formats([format; 2]).define("STREAMS", streams).define("SLICES", slices);
            let shape = LaunchConfig::new([grid[0], grid[1], 1], 32 * warps, 2 * TILE_TOKENS * (staged + PADDING));
            (b.kernel(spec.define("WARPS", warps)), shape)
        };
        let down_warps = slice.div_ceil(gemm::span(op.down.format)).min(MAX_WARPS);
        // The last step of the second kernel takes four warps.
        let stream_warps =
            rank.div_ceil(gemm::span(op.up.format)).min(MAX_WARPS / streams).max(4usize.div_ceil(streams));
        Self([
            kernel(
                "hyper_connection/hyper_pre_down.cu",
                op.down.format,
                down_warps,
                [rank / 16 + 1, streams * slices],
                slice,
            ),
            kernel(
                "hyper_connection/hyper_pre_up.cu",
                op.up.format,
                streams * stream_warps,
                [op.width() / 16, 1],
                rank,
            ),
        ])
    }

    fn launch(&self, queue: &mut Queue, args: &HyperPreArgs) -> Result<()> {
        self.0.iter().try_for_each(|&(kernel, mut config)| {
            config.grid[2] = (args.tokens as usize).div_ceil(TILE_TOKENS);
            queue.launch(kernel, config, args)
        })
    }
}

/// A hyper-connection pre, unfused, around ordinary GEMMs.
struct Staged {
    norm: Streams,
    down: Gemm,
    inject: Option<Gemm>,
    activate: Kernel,
    up: Gemm,
    blend: Kernel,
}

impl Staged {
    fn new(
        b: &mut Builder,
        engine: Engine,
        op: &model::HyperPre,
        [down, up]: [Placed; 2],
        args: &HyperPreArgs,
    ) -> Self {
        let (fast, normed, stride) = (engine != Engine::Portable, args.from.normed, down.rows + op.streams);
        let inject = op.gates.as_ref().map(|_| {
            let weights = Placed { format: Format::F32, rows: op.streams, data: args.inject.cast(), ..down };
            Gemm::new(b, engine, weights, None, normed, Output::f32(args.records.at(down.rows), stride))
        });
        Self {
            norm: Streams::new(b, fast, op.streams, args.from),
            down: Gemm::new(b, engine, down, None, normed, Output::f32(args.records, stride)),
            inject,
            activate: b.kernel(Spec::new("hyper_connection/hyper_pre_activate.cu").define("STREAMS", op.streams)),
            up: Gemm::new(b, engine, up, None, args.low, Output::bf16(args.logits, up.rows)),
            blend: b.kernel(
                vectorized("hyper_connection/hyper_pre_blend.cu", fast, op.width()).define("STREAMS", op.streams),
            ),
        }
    }

    fn launch(&self, queue: &mut Queue, args: &HyperPreArgs) -> Result<()> {
        let tokens = args.tokens as usize;
        self.norm.launch(queue, tokens)?;
        self.down.dense(queue, tokens, Pdl::PrefetchWeights)?;
        if let Some(inject) = &self.inject {
            inject.dense(queue, tokens, Pdl::Independent)?;
        }
        queue.launch(self.activate, LaunchConfig::new([tokens, 1, 1], 128, 0), args)?;
        self.up.dense(queue, tokens, Pdl::PrefetchWeights)?;
        queue.launch(self.blend, LaunchConfig::new([tokens, 1, 1], token_threads(&args.from), 0), args)
    }
}

/// It has one of the two forms, or both.
pub struct HyperPre {
    fused: Option<Fused>,
    staged: Option<Staged>,
    args: HyperPreArgs,
}

impl HyperPre {
    /// `hyper_post` is the op before it, if it is to be done in the same kernels. That one has gates.
    pub fn new(b: &mut Builder, engine: Engine, hyper_post: Option<&model::HyperPost>, op: &model::HyperPre) -> Self {
        let (all, width, rank) = (op.norm.len(), op.width(), op.down.rows);
        // Slices are whole spans of any format, and make enough blocks for every multiprocessor.
        let wanted = b.target.multiprocessors.div_ceil(rank.div_ceil(16) * op.streams).min(4);
        let slice = width.div_ceil(wanted).next_multiple_of(256).min(MAX_SLICE);
        let [down, up] = [&op.down, &op.up].map(|matrix| b.matrix(matrix));
        let inject = op.gate_weights.as_ref().map(|weights| b.vector(weights)).unwrap_or_default();
        let gates = op.gates.map(|gates| b.buffer(gates)).unwrap_or_default();
        let args = HyperPreArgs {
            from: HyperStreamArgs {
                streams: b.buffer(op.input),
                norm: b.vector(&op.norm),
                normed: b.scratch_rows(all),
                width: width as u32,
                eps: op.eps,
                ..hyper_post.map(|hyper_post| hyper_post_args(b, hyper_post)).unwrap_or_default()
            },
            down: down.data,
            down_scales: down.scales,
            up: up.data,
            up_scales: up.scales,
            inject,
            records: b.scratch_rows(op.streams * width.div_ceil(slice) * (rank + op.streams + 2)),
            low: b.scratch_rows(rank),
            logits: b.scratch_rows(all),
            gates,
            out: b.buffer(op.out),
            tokens: 0,
            rank: rank as u32,
            slice: slice as u32,
        };
        let fused = matches!(engine, Engine::Tensor | Engine::Warpgroup).then(|| Fused::new(b, op, slice));
        let staged =
            (fused.is_none() || !b.config.deterministic).then(|| Staged::new(b, engine, op, [down, up], &args));
        Self { fused, staged, args }
    }

    pub fn launch(&self, queue: &mut Queue, tokens: usize) -> Result<()> {
        let args = &HyperPreArgs { tokens: tokens as u32, ..self.args };
        match &self.fused {
            Some(fused) if tokens <= FUSED_TOKENS || self.staged.is_none() => fused.launch(queue, args),
            _ => self.staged.iter().try_for_each(|staged| staged.launch(queue, args)),
        }
    }
}
