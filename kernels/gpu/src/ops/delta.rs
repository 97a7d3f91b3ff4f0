//! The Gated DeltaNet mixer.

use spillway_ir::{GatedDelta, Result};

use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{DELTA_CHUNK as CHUNK, DeltaArgs};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

/// The columns of the state and the threads of a block of `delta_recurrent.cu`.
const STEP_COLUMNS: usize = 32;
const STEP_THREADS: usize = 128;
/// Warps of each kind in a block of `delta_chunk_scan.cu`, and its most stages.
const SCAN_WARPS: usize = 2;
const MAX_SCAN_STAGES: usize = 3;
/// The size of a `ChunkMatrices` in `delta_chunks.cuh`.
const CHUNK_MATRICES: usize = 2 * CHUNK * (2 * CHUNK + 16) + 3 * CHUNK * 4;

fn key_record(key_dim: usize) -> usize {
    2 * CHUNK * (2 * key_dim + 16)
}

/// The size of a `Stage` in `delta_chunk_scan.cu`.
fn scan_stage(key_dim: usize) -> usize {
    key_record(key_dim) + CHUNK_MATRICES + CHUNK * (16 * SCAN_WARPS + 2) * 2
}

impl GpuOp for GatedDelta {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_attention(target, &[Variant::Tensor])
    }

    fn unsuited(&self) -> Option<String> {
        let GatedDelta { key_dim, value_dim, taps, .. } = *self;
        (key_dim % 32 != 0 || value_dim % 32 != 0 || key_dim > 128 || value_dim > 256 || taps > 8).then(|| {
        format!("needs keys up to 128 and values up to 256 in steps of 32, and up to 8 taps, not {key_dim}, {value_dim} and {taps}")
    })
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Delta::new(to.b, to.variant, self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}

/// The recurrent form of the delta rule.
#[derive(Clone, Copy)]
struct Recurrent {
    /// For sequences of any length, and for those of one row.
    kernels: [Kernel; 2],
    finish: Kernel,
}

impl Recurrent {
    /// Runs the first `entries` of the step's table of sequences.
    fn launch(self, queue: &mut Queue, step: &Step, args: &DeltaArgs, entries: usize) -> Result<()> {
        let [heads, keys, values] = [args.value_heads, args.key_dim, args.value_dim].map(|n| n as usize);
        let shape = LaunchConfig::new([values / STEP_COLUMNS, heads, entries], STEP_THREADS, 0);
        queue.launch(self.kernels[usize::from(step.longest == 1)], shape, args)?;
        queue.launch(self.finish, LaunchConfig::new([1, heads, entries], 2 * keys + values, 0), args)
    }
}

enum Kernels {
    Portable(Kernel),
    Stepwise(Recurrent),
    /// `step` is the same, and takes only short sequences.
    Chunked {
        step: Recurrent,
        prepare: Kernel,
        scan: Kernel,
        scan_stages: usize,
        finish: Kernel,
    },
}

pub struct Delta {
    kernels: Kernels,
    history: Kernel,
    args: DeltaArgs,
    /// Those of an entry of the history.
    channels: usize,
}

impl Delta {
    pub fn new(b: &mut Builder, variant: Variant, op: &GatedDelta) -> Self {
        let chunks = b.config.fixed_tokens() / CHUNK + b.config.sequences;
        let channels = op.value_heads * (2 * op.key_dim + op.value_dim);
        let args = DeltaArgs {
            input: b.buffer(op.input),
            conv: b.vector(&op.conv),
            decay: b.vector(&op.decay),
            dt_bias: b.vector(&op.dt_bias),
            norm: b.vector(&op.norm),
            key_records: b.scratch(chunks * op.key_heads * key_record(op.key_dim)),
            value_records: b.scratch(chunks * op.value_heads * (CHUNK_MATRICES + CHUNK * op.value_dim * 2)),
            out: b.buffer(op.out),
            state_offset: b.state_part(4 * (op.value_width() * op.key_dim + op.taps * channels)),
            input_width: op.input_width() as u32,
            key_heads: op.key_heads as u32,
            value_heads: op.value_heads as u32,
            key_dim: op.key_dim as u32,
            value_dim: op.value_dim as u32,
            taps: op.taps as u32,
            interleaved: op.interleaved.into(),
            sigmoid_gate: op.sigmoid_gate.into(),
            eps: op.eps,
            ..DeltaArgs::default()
        };
        let kernels = if variant.is_fast() {
            let sized = |file| Spec::new(file).define("KEY_DIM", op.key_dim).define("VALUE_DIM", op.value_dim);
            let recurrent =
                Spec::new("linear_attn/delta_recurrent.cu").define("KEY_DIM", op.key_dim).define("TAPS", op.taps);
            let step = Recurrent {
                kernels: [false, !b.config.deterministic]
                    .map(|one_row| b.kernel(recurrent.clone().define("ONE_ROW", one_row))),
                finish: b.kernel(sized("linear_attn/delta_recurrent_finish.cu").define("TAPS", op.taps)),
            };
            if matches!(variant, Variant::Tensor | Variant::TensorF16) {
                let scan_stages = (b.target.shared_memory / scan_stage(op.key_dim)).min(MAX_SCAN_STAGES);
                let prepare = sized("linear_attn/delta_chunk_prepare.cu").define("TAPS", op.taps);
                let scan = sized("linear_attn/delta_chunk_scan.cu").define("WARPS", SCAN_WARPS);
                Kernels::Chunked {
                    step,
                    prepare: b.kernel(prepare.with_fragments(b.target)),
                    scan: b.kernel(scan.define("STAGES", scan_stages).with_fragments(b.target)),
                    scan_stages,
                    finish: b.kernel(sized("linear_attn/delta_gated_norm.cu")),
                }
            } else {
                Kernels::Stepwise(step)
            }
        } else {
            Kernels::Portable(b.kernel(Spec::new("linear_attn/delta_portable.cu")))
        };
        Self { kernels, history: b.kernel(Spec::new("linear_attn/delta_conv_state.cu")), args, channels }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let all = DeltaArgs { sequences: step.sequence_table, ..self.args };
        let [key_heads, heads, keys, values] =
            [all.key_heads, all.value_heads, all.key_dim, all.value_dim].map(|n| n as usize);
        let (args, sequences) = match self.kernels {
            Kernels::Portable(kernel) => {
                let sequences = step.decode_rows + step.prefills;
                queue.launch(kernel, LaunchConfig::new([1, heads, sequences], 128, 8 * (keys + values)), &all)?;
                (all, sequences)
            }
            Kernels::Stepwise(recurrent) => {
                return recurrent.launch(queue, step, &all, step.decode_rows + step.prefills);
            }
            Kernels::Chunked { step: short, prepare, scan, scan_stages, finish } => {
                if step.decode_rows > 0 {
                    short.launch(queue, step, &all, step.decode_rows)?;
                }
                if step.prefills == 0 {
                    return Ok(());
                }
                let (args, chunks, columns) = (
                    DeltaArgs { sequences: step.prefill_table(), ..all },
                    step.longest.div_ceil(CHUNK),
                    16 * SCAN_WARPS,
                );
                queue.launch(prepare, LaunchConfig::new([chunks, key_heads, step.prefills], 128, 0), &args)?;
                queue.launch(
                    scan,
                    LaunchConfig::new(
                        [values / columns, heads, step.prefills],
                        64 * SCAN_WARPS,
                        scan_stages * scan_stage(keys),
                    ),
                    &args,
                )?;
                queue.launch(finish, LaunchConfig::new([chunks, heads, step.prefills], 128, 0), &args)?;
                (args, step.prefills)
            }
        };
        queue.launch(self.history, LaunchConfig::new([self.channels.div_ceil(256), 1, sequences], 256, 0), &args)
    }
}
