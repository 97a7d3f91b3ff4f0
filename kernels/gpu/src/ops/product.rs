//! Matrix products: dense ones, and those over a list of experts.

use spillway_backend::{Format, Matrix, Mlp, Result};

use crate::abi::{Order, ProductArgs, Store, Work};
use crate::builder::{Builder, Placed};
use crate::queue::{Kernel, Queue, Shape};
use crate::shared::{Bf16, Ptr};
use crate::source::Spec;

/// Tokens in a block of `product_many.cu`.
pub const MANY_TOKENS: usize = 128;
/// Up to here a dense product is bound by reading its weights.
const FEW_TOKENS: usize = 64;

/// Why tensor cores cannot take these matrices.
pub fn unsuited<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> Option<String> {
    let odd = matrices.into_iter().find(|matrix| matrix.cols % 64 != 0)?;
    Some(format!("needs a multiple of 64 columns, not {}", odd.cols))
}

/// Where a product's results go.
#[derive(Debug, Clone, Copy)]
pub struct Output {
    pub start: Ptr<u8>,
    pub stride: usize,
    pub store: Store,
    pub scale: f32,
    pub bias: Ptr<f32>,
}

impl Output {
    pub fn wide(start: Ptr<f32>, stride: usize) -> Self {
        Self { start: start.cast(), stride, store: Store::F32, scale: 1.0, bias: Ptr::default() }
    }

    pub fn added(start: Ptr<f32>, stride: usize, scale: f32) -> Self {
        Self { store: Store::Add, scale, ..Self::wide(start, stride) }
    }

    pub fn narrow(start: Ptr<Bf16>, stride: usize) -> Self {
        Self { store: Store::Bf16, ..Self::wide(start.cast(), stride) }
    }
}

enum Kernels {
    Portable(Kernel),
    Tensor {
        /// For 8, 16 and 32 tokens at a time.
        few: [Kernel; 3],
        warps: usize,
        many: Kernel,
        bands: usize,
        many_shared: usize,
    },
}

pub struct Product {
    kernels: Kernels,
    pub args: ProductArgs,
    gated: bool,
}

impl Product {
    /// `first · x`, or with a second matrix `silu(first · x) · (second · x)`. The second lies after the first.
    pub fn new(
        b: &mut Builder,
        fast: bool,
        first: Placed,
        second: Option<Placed>,
        input: Ptr<Bf16>,
        out: Output,
    ) -> Self {
        let other = second.unwrap_or(first);
        let args = ProductArgs {
            dense: Work { weights: first.data, scales: first.scales, ..Work::default() },
            second_offset: other.data.0 - first.data.0,
            second_scales: ((other.scales.0 - first.scales.0) / 4) as u32,
            input,
            bias: out.bias,
            out: out.start,
            rows: first.rows as u32,
            cols: first.cols as u32,
            out_stride: out.stride as u32,
            outputs_per_input: 1,
            scale: out.scale,
            store: out.store as u32,
            ..ProductArgs::default()
        };
        let spec = |file| Spec::new(file).format(first.format).define("GLU", second.is_some());
        let kernels = if fast {
            let (bands, stages, many_shared) = many_shape(first.format, b.target.shared_memory);
            // A matrix of few rows needs more warps in a block to keep the memory busy.
            let most_warps = if first.rows > 4096 { 8 } else { 16 };
            Kernels::Tensor {
                few: [1usize, 2, 4].map(|tiles| b.kernel(spec("product_few.cu").define("TILES", tiles))),
                warps: first.format.row_bytes(first.cols).div_ceil(256).min(most_warps),
                many: b.kernel(spec("product_many.cu").define("BANDS", bands).define("STAGES", stages)),
                bands,
                many_shared,
            }
        } else {
            Kernels::Portable(b.kernel(spec("product_portable.cu")))
        };
        Self { kernels, args, gated: second.is_some() }
    }

    /// Runs the first `tokens` rows of the input.
    pub fn dense(&self, queue: &mut Queue, tokens: usize, order: Order) -> Result<()> {
        if tokens <= FEW_TOKENS {
            return self.dense_invariant(queue, tokens, order);
        }
        self.many(queue, self.dense_args(tokens, order), |per_block| tokens.div_ceil(per_block))
    }

    /// The same, with arithmetic that does not depend on the number of tokens.
    pub fn dense_invariant(&self, queue: &mut Queue, tokens: usize, order: Order) -> Result<()> {
        self.few(queue, self.dense_args(tokens, order), tokens, |per_block| tokens.div_ceil(per_block))
    }

    /// Runs work items that mostly have no more than `usual_tokens`.
    pub fn listed(
        &self,
        queue: &mut Queue,
        list: Ptr<Work>,
        items: usize,
        usual_tokens: usize,
        order: Order,
    ) -> Result<()> {
        self.few(queue, ProductArgs { list, order: order as u32, ..self.args }, usual_tokens, |_| items)
    }

    /// Runs work items of 1 to [`MANY_TOKENS`] tokens whose weights are on the device.
    pub fn listed_many(&self, queue: &mut Queue, list: Ptr<Work>, items: usize) -> Result<()> {
        self.many(queue, ProductArgs { list, ..self.args }, |_| items)
    }

    fn dense_args(&self, tokens: usize, order: Order) -> ProductArgs {
        ProductArgs { dense: Work { count: tokens as u32, ..self.args.dense }, order: order as u32, ..self.args }
    }

    /// Blocks along the rows, if each takes `rows` rows of weights.
    fn row_blocks(&self, rows: usize) -> usize {
        (self.args.rows as usize).div_ceil(if self.gated { rows / 2 } else { rows })
    }

    /// `height` gives the grid's height from the tokens that a block takes.
    fn few(&self, queue: &mut Queue, args: ProductArgs, tokens: usize, height: impl Fn(usize) -> usize) -> Result<()> {
        match self.kernels {
            Kernels::Portable(kernel) => {
                queue.launch(kernel, Shape([(args.rows as usize).div_ceil(4), height(8), 1], 128, 0), &args)
            }
            Kernels::Tensor { few, warps, .. } => {
                let tiles = tokens.div_ceil(8).next_power_of_two().min(4);
                let shape = Shape([self.row_blocks(16), height(8 * tiles), 1], 32 * warps, 512 * warps * tiles);
                queue.launch(few[tiles.ilog2() as usize], shape, &args)
            }
        }
    }

    fn many(&self, queue: &mut Queue, args: ProductArgs, height: impl Fn(usize) -> usize) -> Result<()> {
        let Kernels::Tensor { many, bands, many_shared, .. } = self.kernels else {
            return self.few(queue, args, MANY_TOKENS, height);
        };
        queue.launch(many, Shape([self.row_blocks(64 * bands), height(MANY_TOKENS), 1], 64 * bands, many_shared), &args)
    }
}

/// The bands and stages of `product_many.cu` that fit in shared memory, and the bytes they take.
fn many_shape(format: Format, limit: usize) -> (usize, usize, usize) {
    let stage = |bands: usize| 64 * bands * format.row_bytes(64) + MANY_TOKENS * 128;
    let bands = if 2 * stage(4) <= limit { 4 } else { 2 };
    let stages = (limit / stage(bands)).clamp(2, 4);
    (bands, stages, stages * stage(bands))
}

/// Products of one input whose results lie end to end.
pub struct Products(pub Vec<Product>);

impl Products {
    pub fn new(b: &mut Builder, fast: bool, parts: &[&Matrix], input: Ptr<Bf16>, mut out: Output) -> Self {
        let placed = b.matrices(parts);
        let products = placed.into_iter().map(|matrix| {
            let product = Product::new(b, fast, matrix, None, input, out);
            out.start = out.start.at(4 * matrix.rows);
            if out.bias != Ptr::default() {
                out.bias = out.bias.at(matrix.rows);
            }
            product
        });
        Self(products.collect())
    }

    /// Each product with its order: only the first waits for the input.
    pub fn each(&self) -> impl Iterator<Item = (&Product, Order)> {
        self.0.iter().zip([Order::WeightsEarly].into_iter().chain(std::iter::repeat(Order::Beside)))
    }
}

/// The two products of a feed-forward block.
pub struct Feed {
    pub up: Product,
    pub down: Product,
}

impl Feed {
    pub fn new(b: &mut Builder, fast: bool, mlp: &Mlp, input: Ptr<Bf16>, out: Output) -> Self {
        let [gate, up, down] = mlp.matrices().map(|matrix| b.matrix(matrix));
        Self::of(b, fast, [gate, up, down], 1, input, out)
    }

    /// For matrices already placed, where each row of the input has `fan_out` rows of output.
    pub fn of(
        b: &mut Builder,
        fast: bool,
        [gate, up, down]: [Placed; 3],
        fan_out: usize,
        input: Ptr<Bf16>,
        out: Output,
    ) -> Self {
        let hidden = b.scratch_rows(fan_out * up.rows);
        let mut up = Product::new(b, fast, gate, Some(up), input, Output::narrow(hidden, up.rows));
        up.args.outputs_per_input = fan_out as u32;
        Self { up, down: Product::new(b, fast, down, None, hidden, out) }
    }
}
