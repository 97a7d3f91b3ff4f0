//! The MLPs of experts as a grouped GEMM (llama.cpp's MUL_MAT_ID), each split over all threads.

use std::ops::Range;

use spillway_ir::{Activation, Format, Matrix, MatrixView, Mlp, Result};

use crate::integer;
use crate::math::{add_scaled, sigmoid, silu};
use crate::matmul::{Inputs, Matmul, address, item_rows};
use crate::memory::{Grid, block, carve, whole_lines};
use crate::pool::{Pool, share};
use crate::simd::{Isa, vectorized};

/// The most that a thread prefetches of the down weights while it waits for the others.
const UPCOMING_BYTES: usize = 128 << 10;
const FETCHED_AT_ONCE: usize = 16;

/// One expert, and the consecutive rows of the inputs and outputs that it owns.
pub struct ExpertTask<'a> {
    /// Without a gate, `gate` is `up` again and only its activation counts.
    pub is_gated: bool,
    pub gate: MatrixView<'a>,
    pub up: MatrixView<'a>,
    pub down: MatrixView<'a>,
    /// Added to the outputs of `gate`, `up` and `down`.
    pub biases: Option<[&'a [f32]; 3]>,
    pub activation: Activation,
    pub rows: Range<usize>,
}

impl<'a> ExpertTask<'a> {
    /// An expert whose gate, up and down matrices are read from these views.
    pub fn over(mlp: &'a Mlp, [gate, up, down]: [MatrixView<'a>; 3], rows: Range<usize>) -> Self {
        let biases = mlp.biases.as_ref().map(|biases| biases.each_ref().map(|bias| &bias[..]));
        Self { is_gated: mlp.gate.is_some(), gate, up, down, biases, activation: mlp.activation, rows }
    }

    /// One whose bytes lie in one run, as [`Mlp::packed_layout`] has them.
    pub fn packed(mlp: &'a Mlp, bytes: &'a [u8], rows: Range<usize>) -> Self {
        let (matrices, (starts, _)) = (mlp.matrices(), mlp.packed_layout());
        Self::over(mlp, [0, 1, 2].map(|i| matrices[i].view_of(&bytes[starts[i]..][..matrices[i].data.len()])), rows)
    }

    pub(crate) fn new(mlp: &'a Mlp, rows: Range<usize>) -> Self {
        Self::over(mlp, mlp.matrices().map(Matrix::view), rows)
    }

    /// Turns the gate's outputs for the rows from `first` on into hidden activations.
    #[inline(always)]
    fn activate(&self, first: usize, gates: &mut [f32], ups: &mut [f32]) {
        if let Some([gate, up, _]) = self.biases {
            add_scaled(gates, 1.0, &gate[first..]);
            add_scaled(ups, 1.0, &up[first..]);
        }
        match self.activation {
            // Unlike `max`, this keeps a NaN.
            Activation::SquaredRelu => gates.iter_mut().for_each(|up| *up = if *up < 0.0 { 0.0 } else { *up * *up }),
            Activation::GeluTanh => {
                let [linear, cubic] = Activation::GELU_TERMS;
                for (gate, up) in gates.iter_mut().zip(ups) {
                    *gate *= sigmoid(*gate * (linear + cubic * *gate * *gate)) * *up;
                }
            }
            Activation::Silu => {
                for (gate, up) in gates.iter_mut().zip(ups) {
                    *gate = silu(*gate) * *up;
                }
            }
            Activation::Clamped { alpha, limit } => {
                // Unlike `min`, this keeps a NaN.
                let capped = |value: f32| if value > limit { limit } else { value };
                for (gate, up) in gates.iter_mut().zip(ups) {
                    let (value, up) = (capped(*gate), -capped(-capped(*up)));
                    *gate = value * sigmoid(alpha * value) * (up + 1.0);
                }
            }
        }
    }
}

/// Hands `run` the tasks for experts that lie in their file, each given with its rows. Those that must be repacked to
/// be used come a few at a time.
pub fn with_fetched(experts: &[(&Mlp, Range<usize>)], mut run: impl FnMut(&[ExpertTask<'_>])) -> Result<()> {
    for experts in experts.chunks(FETCHED_AT_ONCE) {
        let matrices = experts.iter().flat_map(|(mlp, _)| mlp.matrices());
        let bytes = matrices.map(|matrix| matrix.data.fetch()).collect::<Result<Vec<_>>>()?;
        let tasks = experts.iter().zip(bytes.chunks(3)).map(|((mlp, rows), bytes)| {
            ExpertTask::over(mlp, [0, 1, 2].map(|part| mlp.matrices()[part].view_of(&bytes[part])), rows.clone())
        });
        run(&Vec::from_iter(tasks));
    }
    Ok(())
}

/// A way to compute matmuls.
pub trait Kernel: Sync {
    /// The instruction set for everything else.
    fn isa(&self) -> Isa;

    /// As [`item_rows`], with `tokens` the most that any task has.
    fn item_rows(&self, matrix: &MatrixView<'_>, rows: usize, tokens: usize, threads: usize) -> usize {
        item_rows(matrix, rows, tokens, threads)
    }

    /// # Safety
    ///
    /// As for [`Matmul::run`].
    unsafe fn multiply(&self, matmul: &Matmul<'_>, thread: usize);
}

impl Kernel for Isa {
    fn isa(&self) -> Isa {
        *self
    }

    unsafe fn multiply(&self, matmul: &Matmul<'_>, _: usize) {
        // SAFETY: passed on to the caller.
        unsafe { matmul.run(*self) }
    }
}

/// The scratch values that [`run`] needs for this many rows of experts of these formats and sizes.
pub fn scratch_len(formats: impl IntoIterator<Item = Format>, rows: usize, width: usize, intermediate: usize) -> usize {
    2 * rows * whole_lines(intermediate) + integer::scratch_len(formats, rows, width.max(intermediate))
}

/// The items of a job over one matrix of every task.
struct Split<'a, F> {
    tasks: &'a [ExpertTask<'a>],
    matrix: F,
    rows: usize,
    per_task: usize,
}

impl<'a, F: Fn(&'a ExpertTask<'a>) -> &'a MatrixView<'a>> Split<'a, F> {
    fn new(tasks: &'a [ExpertTask<'a>], kernel: &impl Kernel, threads: usize, matrix: F) -> Self {
        let height = tasks.iter().map(|task| matrix(task).rows).max().unwrap_or(0);
        let tokens = tasks.iter().map(|task| task.rows.len()).max().unwrap_or(0);
        let rows = kernel.item_rows(matrix(&tasks[0]), height * tasks.len(), tokens, threads);
        Self { tasks, matrix, rows, per_task: height.div_ceil(rows) }
    }

    fn items(&self) -> usize {
        self.tasks.len() * self.per_task
    }

    fn item(&self, item: usize) -> (&'a ExpertTask<'a>, Range<usize>) {
        let task = &self.tasks[item / self.per_task];
        (task, block(item % self.per_task, self.rows, (self.matrix)(task).rows))
    }

    /// The addresses from an item's weights to the end of their matrix. Past the last item, those of the last.
    fn weights(&self, item: usize) -> Range<usize> {
        let (task, rows) = self.item(item.min(self.items() - 1));
        let matrix = (self.matrix)(task);
        address(matrix, rows.start)..address(matrix, matrix.rows)
    }
}

/// Writes `down(activation(gate x, up x))` for the rows of every task.
///
/// # Safety
///
/// No two tasks may own the same row.
pub unsafe fn run(
    pool: &mut Pool,
    kernel: &impl Kernel,
    tasks: &[ExpertTask<'_>],
    inputs: Inputs<'_>,
    mut scratch: &mut [f32],
    outputs: &mut [f32],
) {
    let Some(first) = tasks.first() else { return };
    let threads = pool.threads();
    let stride = whole_lines(tasks.iter().map(|task| task.up.rows).max().unwrap_or(0));
    let len = stride * tasks.iter().map(|task| task.rows.end).max().unwrap_or(0);
    let (hidden, ups) = (carve(&mut scratch, len), carve(&mut scratch, len));
    let (rising, falling) =
        (Split::new(tasks, kernel, threads, |task| &task.gate), Split::new(tasks, kernel, threads, |task| &task.down));

    let formats = tasks.iter().flat_map(|task| [task.gate.format, task.up.format]);
    let inputs =
        Inputs { rounded: integer::round(pool, kernel.isa(), formats, inputs, first.up.cols, scratch), ..inputs };
    let (gates, ups) = (Grid::new(hidden, stride), Grid::new(ups, stride));
    let activate = |item, thread| {
        let (task, rows) = rising.item(item);
        let matmul =
            |matrix, out, next| Matmul { matrix, rows: rows.clone(), inputs, tokens: task.rows.clone(), out, next };
        // SAFETY: items differ in their task, and so in their tokens, or else in their rows.
        unsafe {
            let next = rising.weights(item + 1).start;
            if task.is_gated {
                kernel.multiply(&matmul(&task.gate, gates, address(&task.up, rows.start)), thread);
                kernel.multiply(&matmul(&task.up, ups, next), thread);
            } else {
                kernel.multiply(&matmul(&task.up, gates, next), thread);
            }
            vectorized!(kernel.isa(), |_| for token in task.rows.clone() {
                task.activate(rows.start, gates.part(token, rows.clone()), ups.part(token, rows.clone()));
            });
        }
    };
    pool.run_before(rising.items(), activate, |thread| {
        let items = share(falling.items(), thread, threads);
        let weights = falling.weights(items.start);
        let bytes = items.len() * falling.rows * first.down.format.row_bytes(first.down.cols);
        weights.start..weights.end.min(weights.start + bytes.min(UPCOMING_BYTES))
    });

    let (inputs, out) = (Inputs::new(hidden, stride), Grid::new(outputs, first.down.rows));
    let formats = tasks.iter().map(|task| task.down.format);
    let inputs =
        Inputs { rounded: integer::round(pool, kernel.isa(), formats, inputs, first.down.cols, scratch), ..inputs };
    pool.run(falling.items(), |item, thread| {
        let ((task, rows), next) = (falling.item(item), falling.weights(item + 1).start);
        let matmul = Matmul { matrix: &task.down, rows, inputs, tokens: task.rows.clone(), out, next };
        // SAFETY: items differ in their task, and so in their tokens, or else in their rows.
        unsafe {
            kernel.multiply(&matmul, thread);
            if let Some([.., bias]) = task.biases {
                for token in matmul.tokens {
                    add_scaled(out.part(token, matmul.rows.clone()), 1.0, &bias[matmul.rows.start..]);
                }
            }
        }
    });
}
