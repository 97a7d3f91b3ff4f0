//! Matmuls: GEMV for few tokens and GEMM for many, either dense (llama.cpp's MUL_MAT) or as a grouped GEMM over a list
//! of experts (MUL_MAT_ID).

use spillway_ir::{Activation, Format, Matrix, Mlp, Moe, Result, Vector};

use super::gemm_tiled::TiledGemm;
use super::gemv_simt::{self, SimtGemv};
use super::gemv_tma::{self, TmaGemv};
use crate::compile::abi::{GemmArgs, Part, Pdl, Store, Work};
use crate::compile::shared::{Bf16, Ptr};
use crate::compile::source::Spec;
use crate::runtime::builder::{Builder, Placed};
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// Tokens in a GEMM's tile, unless it has wider ones.
pub const GEMM_TILE_TOKENS: usize = 128;
/// Up to here a dense GEMM is bound by reading its weights.
const MAX_GEMV_TOKENS: usize = 64;
/// The same for an expert in prefill, and the most work items that the GEMV has of one.
const MAX_EXPERT_GEMV_TOKENS: usize = 16;
pub const MAX_GEMV_ITEMS: usize = 4;
/// A matrix of no more rows than this would leave most of a GEMM block idle.
const MAX_GEMV_ROWS: usize = 64;
/// Up to here a GEMV is quicker on a matrix that makes only a few tiles, such as a router.
const MAX_SMALL_GEMV_TOKENS: usize = 256;
/// A matrix of more rows than this fills the device with GEMM blocks, however few the tokens.
const TALL_ROWS: usize = 32_768;
/// Beyond this, persistent blocks are quicker on such a matrix.
const MAX_TALL_GEMV_TOKENS: usize = 24;
/// Tensor cores round block formats to bf16. With fewer rows than their tile, that error does not average out over the
/// result, so such a matrix is multiplied in f32.
const TILE_ROWS: usize = 16;

/// Why tensor cores cannot take these matrices.
pub fn unsuited<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> Option<String> {
    let odd = matrices.into_iter().find(|matrix| matrix.cols % 64 != 0)?;
    Some(format!("needs a multiple of 64 columns, not {}", odd.cols))
}

/// The columns that a warp takes at once of a matrix by itself: `SPAN` in `gemv_*.cuh`.
pub fn span(format: Format) -> usize {
    if format.block_cols() > 1 { 256 } else { 256 / format.block_bytes() }
}

/// The hardware that a matmul runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Portable,
    Tensor,
    /// Tensor cores, and for many tokens their asynchronous form.
    Warpgroup,
    /// Ordinary arithmetic.
    Simt,
    /// The same, and for many tokens AMD's matrix cores or NVIDIA's f16 tensor cores.
    Cores,
}

/// Where a matmul's results go.
#[derive(Debug, Clone, Copy)]
pub struct Output {
    pub start: Ptr<u8>,
    pub stride: usize,
    pub store: Store,
    pub scale: f32,
}

impl Output {
    pub fn f32(start: Ptr<f32>, stride: usize) -> Self {
        Self { start: start.cast(), stride, store: Store::F32, scale: 1.0 }
    }

    pub fn added(start: Ptr<f32>, stride: usize, scale: f32) -> Self {
        Self { store: Store::Add, scale, ..Self::f32(start, stride) }
    }

    pub fn bf16(start: Ptr<Bf16>, stride: usize) -> Self {
        Self { store: Store::Bf16, ..Self::f32(start.cast(), stride) }
    }
}

#[derive(Clone, Copy)]
enum Kernels {
    Portable(Kernel),
    Tensor {
        /// For 8, 16 and 32 tokens at a time.
        gemv: [Kernel; 3],
        warps: usize,
    },
    Simt(SimtGemv),
}

/// A matrix's place relative to a work item's addresses.
fn part(matrix: Placed, weights: Ptr<u8>, scales: Ptr<f32>) -> Part {
    Part {
        weights: matrix.data.0.wrapping_sub(weights.0),
        scales: matrix.scales.0.wrapping_sub(scales.0),
        bias: matrix.bias.unwrap_or(scales).0.wrapping_sub(scales.0),
    }
}

#[derive(Clone, Copy)]
pub struct Gemm {
    kernels: Kernels,
    /// Its sums differ from the GEMV's in the last bits, so a deterministic config has none.
    gemm: Option<TiledGemm>,
    /// So do this one's.
    tma: Option<TmaGemv>,
    pub args: GemmArgs,
    gated: bool,
    /// It takes the GEMM kernel from half as many tokens on.
    tall: bool,
}

impl Gemm {
    /// `first · x`, or with a second matrix the activation of both matmuls.
    pub fn new(
        b: &mut Builder,
        engine: Engine,
        first: Placed,
        second: Option<(Placed, Activation)>,
        input: Ptr<Bf16>,
        out: Output,
    ) -> Self {
        let (other, activation) = second.unwrap_or((first, Activation::Silu));
        let ([alpha, cubic], limit, shift) = match activation {
            Activation::Silu | Activation::SquaredRelu => ([1.0, 0.0], f32::INFINITY, 0.0),
            Activation::GeluTanh => (Activation::GELU_TERMS, f32::INFINITY, 0.0),
            Activation::Clamped { alpha, limit } => ([alpha, 0.0], limit, 1.0),
        };
        let args = GemmArgs {
            dense: Work { weights: first.data, scales: first.scales, ..Work::default() },
            first: part(first, first.data, first.scales),
            second: part(other, first.data, first.scales),
            input,
            out: out.start,
            rows: first.rows as u32,
            cols: first.cols as u32,
            out_stride: out.stride as u32,
            outputs_per_input: 1,
            scale: out.scale,
            store: out.store as u32,
            biased: first.bias.is_some().into(),
            alpha,
            limit,
            shift,
            cubic,
            ..GemmArgs::default()
        };
        let spec = |file| Spec::new(file).formats([first.format, other.format]).define("GLU", second.is_some());
        let kernels = match engine {
            Engine::Portable => Kernels::Portable(b.kernel(spec("gemm/gemm_portable.cu"))),
            Engine::Tensor | Engine::Warpgroup => {
                // A matrix of few rows needs more warps in a block to keep the memory busy.
                let max_warps = if first.rows > 4096 { 2 } else { 16 };
                let span = if spec("gemm/gemv.cu").is_block_quant() { 256 } else { span(first.format) };
                Kernels::Tensor {
                    gemv: [1usize, 2, 4].map(|tiles| b.kernel(spec("gemm/gemv.cu").define("TILES", tiles))),
                    warps: first.cols.div_ceil(span).min(max_warps),
                }
            }
            Engine::Simt | Engine::Cores => Kernels::Simt(SimtGemv::new(b, first, second.is_some(), spec)),
        };
        let gemm = if b.config.deterministic { None } else { TiledGemm::new(b, engine, first.format, spec) };
        let tma = (engine == Engine::Warpgroup && !b.config.deterministic)
            .then(|| TmaGemv::new(b, [first.format, other.format], first.cols, spec("gemm/gemv_tma.cu")))
            .flatten();
        Self { kernels, gemm, tma, args, gated: second.is_some(), tall: first.rows > TALL_ROWS }
    }

    /// For an LM head, which the self-test cuts to a few rows. It must take the same kernels at any height.
    pub fn lm_head(self) -> Self {
        Self { tall: true, ..self }
    }

    /// For routed experts, of which several run at once and so make enough blocks.
    fn routed(mut self, matrices: [Placed; 2]) -> Self {
        if let Kernels::Tensor { warps, .. } = &mut self.kernels {
            *warps = (*warps).min(4);
        }
        // Work items give each expert's own addresses, so those that it was placed at are offsets.
        [self.args.first, self.args.second] = matrices.map(|matrix| part(matrix, Ptr::default(), Ptr::default()));
        self
    }

    /// Runs the first `tokens` rows of the input.
    pub fn dense(&self, queue: &mut Queue, tokens: usize, pdl: Pdl) -> Result<()> {
        let max_gemv_tokens =
            if matches!(self.kernels, Kernels::Simt(_)) { gemv_simt::MAX_TOKENS } else { MAX_GEMV_TOKENS };
        let prefers_gemm = |gemm: &TiledGemm| match self.args.rows as usize {
            ..=MAX_GEMV_ROWS => gemm.persistent_blocks.is_some() && tokens > MAX_SMALL_GEMV_TOKENS,
            _ if self.tall && gemm.persistent_blocks.is_some() => tokens > MAX_TALL_GEMV_TOKENS,
            _ if self.tall || gemm.fills_device(self.row_blocks(gemm.rows)) => tokens > max_gemv_tokens / 2,
            _ => tokens > max_gemv_tokens,
        };
        let Some(gemm) = self.gemm.filter(prefers_gemm) else { return self.dense_gemv(queue, tokens, pdl) };
        let row_blocks = self.row_blocks(gemm.rows);
        let item_tokens = gemm.dense_item_tokens(row_blocks, tokens);
        let items = tokens.div_ceil(item_tokens) as u32;
        gemm.launch(
            queue,
            row_blocks,
            &GemmArgs { items, item_tokens: item_tokens as u32, ..self.dense_args(tokens, pdl) },
        )
    }

    /// The same for a router, whose choices would change if its weights were rounded.
    pub fn router(&self, queue: &mut Queue, tokens: usize, pdl: Pdl) -> Result<()> {
        if tokens > MAX_SMALL_GEMV_TOKENS && self.gemm.is_some_and(|gemm| gemm.is_as_exact) {
            return self.dense(queue, tokens, pdl);
        }
        self.dense_gemv(queue, tokens, pdl)
    }

    fn dense_gemv(&self, queue: &mut Queue, tokens: usize, pdl: Pdl) -> Result<()> {
        let args = self.dense_args(tokens, pdl);
        match self.tma.filter(|_| tokens <= MAX_GEMV_TOKENS) {
            Some(tma) => tma.launch(queue, args, tokens.div_ceil(gemv_tma::ITEM_TOKENS) * self.row_blocks(16)),
            None => self.gemv(queue, args, tokens, |per_block| tokens.div_ceil(per_block)),
        }
    }

    /// A grouped GEMV, over a list that may end in unused entries. No work item has more tokens than fill the tiles that
    /// `usual_tokens` need.
    pub fn grouped_gemv(
        &self,
        queue: &mut Queue,
        list: Ptr<Work>,
        items: usize,
        usual_tokens: usize,
        pdl: Pdl,
    ) -> Result<()> {
        let Some(tma) = self.tma.filter(|_| usual_tokens <= gemv_tma::ITEM_TOKENS) else {
            return self.gemv(queue, GemmArgs { list, pdl: pdl as u32, ..self.args }, usual_tokens, |_| items);
        };
        let args = GemmArgs { list, items: items as u32, pdl: pdl as u32, ..self.args };
        tma.launch(queue, args, items * self.row_blocks(16))
    }

    /// The most tokens that a work item of [`Self::grouped_gemm`] may have.
    pub fn item_tokens(&self) -> usize {
        self.gemm.map_or(GEMM_TILE_TOKENS, |gemm| gemm.tokens)
    }

    /// A grouped GEMM, over work items that have tokens and whose weights are on the device.
    pub fn grouped_gemm(&self, queue: &mut Queue, list: Ptr<Work>, items: usize) -> Result<()> {
        let args = GemmArgs { list, items: items as u32, ..self.args };
        match self.gemm {
            Some(gemm) => gemm.launch(queue, self.row_blocks(gemm.rows), &args),
            None => self.gemv(queue, args, GEMM_TILE_TOKENS, |_| items),
        }
    }

    /// Whether [`Self::listed_gemm`] can run, and is no slower than the GEMV on items of few tokens.
    pub fn takes_any_list(&self) -> bool {
        self.gemm.is_some_and(|gemm| gemm.takes_any_list)
    }

    /// A grouped GEMM over a list whose length only the device knows.
    pub fn listed_gemm(&self, queue: &mut Queue, list: Ptr<Work>, length: Ptr<u32>, max_items: usize) -> Result<()> {
        let args = GemmArgs { list, list_length: length, items: max_items as u32, ..self.args };
        let gemm = self.gemm.expect("it takes any list");
        gemm.launch(queue, self.row_blocks(gemm.rows), &args)
    }

    fn dense_args(&self, tokens: usize, pdl: Pdl) -> GemmArgs {
        GemmArgs { dense: Work { count: tokens as u32, ..self.args.dense }, pdl: pdl as u32, ..self.args }
    }

    /// Blocks along the rows, if each takes `rows` rows of weights.
    fn row_blocks(&self, rows: usize) -> usize {
        (self.args.rows as usize).div_ceil(if self.gated { rows / 2 } else { rows })
    }

    /// `height` gives the grid's height from the tokens that a block takes.
    fn gemv(&self, queue: &mut Queue, args: GemmArgs, tokens: usize, height: impl Fn(usize) -> usize) -> Result<()> {
        match self.kernels {
            Kernels::Portable(kernel) => {
                queue.launch(kernel, LaunchConfig::new([(args.rows as usize).div_ceil(4), height(8), 1], 128, 0), &args)
            }
            Kernels::Tensor { gemv, warps, .. } => {
                let tiles = tokens.div_ceil(8).next_power_of_two().min(4);
                let shape =
                    LaunchConfig::new([self.row_blocks(16), height(8 * tiles), 1], 32 * warps, 512 * warps * tiles);
                queue.launch(gemv[tiles.ilog2() as usize], shape, &args)
            }
            Kernels::Simt(gemv) => {
                let (kernel, per_block) = gemv.kernel(tokens);
                let grid = [self.row_blocks(gemv.rows), height(per_block), 1];
                queue.launch(kernel, LaunchConfig::new(grid, gemv_simt::THREADS, 0), &args)
            }
        }
    }
}

/// Matmuls of one input whose results lie end to end.
pub struct Gemms(pub Vec<Gemm>);

impl Gemms {
    pub fn new(
        b: &mut Builder,
        engine: Engine,
        parts: &[&Matrix],
        bias: Option<&Vector>,
        input: Ptr<Bf16>,
        mut out: Output,
    ) -> Self {
        let (placed, mut bias) = (b.matrices(parts), bias.map(|bias| b.vector(bias)));
        let gemms = placed.into_iter().map(|matrix| {
            let few_rows = matrix.rows < TILE_ROWS && matrix.format.block_cols() > 1;
            let engine = if few_rows { Engine::Portable } else { engine };
            let gemm = Gemm::new(b, engine, Placed { bias, ..matrix }, None, input, out);
            out.start = out.start.at(4 * matrix.rows);
            bias = bias.map(|bias| bias.at(matrix.rows));
            gemm
        });
        Self(gemms.collect())
    }

    /// The same matmuls from another input to another f32 output.
    pub fn redirected(&self, input: Ptr<Bf16>, out: Ptr<f32>) -> Self {
        let place = |gemm: &Gemm| out.cast::<u8>().at((gemm.args.out.0 - self.0[0].args.out.0) as usize);
        Self(
            self.0
                .iter()
                .map(|gemm| Gemm { args: GemmArgs { input, out: place(gemm), ..gemm.args }, ..*gemm })
                .collect(),
        )
    }

    /// Each GEMM with its PDL mode: only the first waits for the input.
    pub fn each(&self) -> impl Iterator<Item = (&Gemm, Pdl)> {
        self.0.iter().zip([Pdl::PrefetchWeights].into_iter().chain(std::iter::repeat(Pdl::Independent)))
    }
}

/// The two matmuls of an FFN.
pub struct Ffn {
    pub up: Gemm,
    pub down: Gemm,
}

/// How prefill cuts an expert's tokens into work items.
#[derive(Clone, Copy)]
pub struct ItemSizes {
    pub gemm: usize,
    pub gemv: usize,
    /// What is left after the GEMM's whole items goes to the GEMV if it is no more than this.
    pub max_for_gemv: usize,
}

impl Ffn {
    pub fn item_sizes(&self) -> ItemSizes {
        let (gemv, max_for_gemv) = match self.up.tma.and(self.down.tma) {
            Some(_) => (gemv_tma::ITEM_TOKENS, MAX_GEMV_ITEMS * gemv_tma::ITEM_TOKENS),
            None => (MAX_EXPERT_GEMV_TOKENS, MAX_EXPERT_GEMV_TOKENS),
        };
        ItemSizes { gemm: self.up.item_tokens(), gemv, max_for_gemv }
    }

    pub fn new(b: &mut Builder, engine: Engine, mlp: &Mlp, input: Ptr<Bf16>, out: Output) -> Self {
        let gate = mlp.gate.as_ref().map(|gate| b.matrix(gate));
        let [up, down] = [&mlp.up, &mlp.down].map(|matrix| b.matrix(matrix));
        let mut placed = [gate.unwrap_or(up), up, down];
        for (matrix, bias) in placed.iter_mut().zip(mlp.biases.iter().flatten()) {
            matrix.bias = Some(b.vector(bias));
        }
        Self::of(b, engine, placed, mlp.activation, 1, input, out)
    }

    /// For experts laid out from address 0.
    pub fn routed(
        b: &mut Builder,
        engine: Engine,
        op: &Moe,
        expert: [Placed; 3],
        input: Ptr<Bf16>,
        out: Output,
    ) -> Self {
        let Self { up, down } = Self::of(b, engine, expert, op.experts[0].activation, op.router.top_k, input, out);
        Self { up: up.routed([expert[0], expert[1]]), down: down.routed([expert[2]; 2]) }
    }

    fn of(
        b: &mut Builder,
        engine: Engine,
        [gate, up, down]: [Placed; 3],
        activation: Activation,
        fan_out: usize,
        input: Ptr<Bf16>,
        out: Output,
    ) -> Self {
        let hidden = b.scratch_rows(fan_out * up.rows);
        let second = (activation != Activation::SquaredRelu).then_some((up, activation));
        let mut up = Gemm::new(b, engine, gate, second, input, Output::bf16(hidden, up.rows));
        up.args.squared_relu = second.is_none().into();
        up.args.outputs_per_input = fan_out as u32;
        Self { up, down: Gemm::new(b, engine, down, None, hidden, out) }
    }
}
