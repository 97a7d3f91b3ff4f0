//! Experts computed on the CPU for another device.

use std::sync::Mutex;

use spillway_ir::{Format, PORTABLE, Result};

#[cfg(target_arch = "x86_64")]
use crate::bf16_matmul::{Bf16Matmul, Units};
use crate::cores::usable_cores;
use crate::experts::{self, ExpertTask};
use crate::formats::has_decoder;
use crate::integer;
use crate::matmul::Inputs;
use crate::pool::Pool;
use crate::probe::Noise;
use crate::simd::{CACHE_LINE, Isa};

/// Scratch values reserved at the start, so that usual calls never allocate. Untouched ones take no memory.
const RESERVED_SCRATCH: usize = 4 << 20;
const FILL_PIECE_BYTES: usize = 64 << 10;

/// Runs experts on a pool of threads, of which the caller is one.
pub struct ExpertRunner {
    pool: Pool,
    variant: &'static str,
    isa: Isa,
    #[cfg(target_arch = "x86_64")]
    bf16_matmul: Option<Bf16Matmul>,
    scratch: Vec<f32>,
    /// Which rows a task has claimed.
    owned: Vec<bool>,
}

impl ExpertRunner {
    /// Takes `variant`, or else the [fastest](Self::fastest). Without a thread count, it leaves two cores free, or one
    /// on a machine with up to four.
    pub fn new(threads: Option<usize>, variant: Option<&'static str>) -> Result<Self> {
        Self::with_variant(threads, variant.map_or_else(|| Self::fastest(|_| true), Ok)?)
    }

    /// The first allowed instruction set that agrees with the portable kernels, or else those.
    pub fn fastest(is_allowed: impl Fn(&str) -> bool) -> Result<&'static str> {
        let wanted = Self::with_variant(Some(1), PORTABLE)?.probe();
        for variant in Self::variants().into_iter().filter(|&variant| variant != PORTABLE && is_allowed(variant)) {
            let mut runner = Self::with_variant(Some(1), variant)?;
            #[cfg(target_arch = "x86_64")]
            if runner.bf16_matmul.as_mut().is_some_and(|bf16_matmul| !bf16_matmul.agrees()) {
                continue;
            }
            if runner.probe().iter().zip(&wanted).all(agree) {
                return Ok(variant);
            }
        }
        Ok(PORTABLE)
    }

    /// Takes one of [`Self::variants`], unchecked.
    pub fn with_variant(threads: Option<usize>, variant: &'static str) -> Result<Self> {
        let threads = threads.unwrap_or_else(|| match usable_cores() {
            cores @ 5.. => cores - 2,
            cores => (cores - 1).max(1),
        });
        let pool = Pool::new(threads)?;
        let (scratch, owned) = (vec![0.0; RESERVED_SCRATCH], Vec::with_capacity(1 << 16));
        #[cfg(target_arch = "x86_64")]
        if let Some((_, units)) = Units::available().into_iter().find(|&(name, _)| name == variant) {
            let isa = Isa::named("avx512")?;
            return Ok(Self {
                pool,
                variant,
                isa,
                bf16_matmul: Some(Bf16Matmul::new(units, isa, threads)),
                scratch,
                owned,
            });
        }
        Ok(Self {
            pool,
            variant,
            isa: Isa::named(variant)?,
            #[cfg(target_arch = "x86_64")]
            bf16_matmul: None,
            scratch,
            owned,
        })
    }

    /// The instruction sets that this processor has, fastest first.
    pub fn variants() -> Vec<&'static str> {
        let names = Isa::available().map(|(name, _)| name);
        #[cfg(target_arch = "x86_64")]
        let names = Units::available().into_iter().map(|(name, _)| name).chain(names);
        names.collect()
    }

    pub fn variant(&self) -> &'static str {
        self.variant
    }

    /// What it runs all but bf16 matmuls on.
    pub(crate) fn instruction_set(&self) -> &'static str {
        if Isa::named(self.variant).is_ok() { self.variant } else { "avx512" }
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// While true, threads keep spinning or yielding between runs instead of parking.
    pub fn set_busy_wait(&self, busy_wait: bool) {
        self.pool.set_busy_wait(busy_wait);
    }

    /// Has its threads leave their cores as soon as they stop busy-waiting, for another runner that takes turns with
    /// it.
    pub fn share_cores(&self) {
        self.pool.share_cores();
    }

    /// Has the threads call `fill(offset, piece)` for pieces of `out` that are whole `unit`s, and returns the first error.
    pub fn fill<T: Send>(
        &mut self,
        out: &mut [T],
        unit: usize,
        fill: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let len = (FILL_PIECE_BYTES / size_of::<T>()).next_multiple_of(unit);
        let pieces = Vec::from_iter(out.chunks_mut(len).map(|piece| Mutex::new((piece, Ok(())))));
        self.pool.run(pieces.len(), |index, _| {
            if let Ok((piece, result)) = pieces[index].lock().as_deref_mut() {
                *result = fill(index * len, piece);
            }
        });
        pieces.into_iter().flat_map(Mutex::into_inner).try_for_each(|(_, result)| result)
    }

    /// Writes `down(activation(gate x, up x))` for the rows of every task, and leaves other rows alone. `inputs` and
    /// `outputs` hold one row for each pair of expert and token; they are fastest when aligned to 64 bytes. The `amx`
    /// and `avx512-bf16` variants may round inputs and hidden activations to bf16 for FP8, and all but `portable`
    /// round them to 16-bit integers for the common block formats.
    ///
    /// # Panics
    ///
    /// If shapes disagree, or a task's rows are out of bounds or belong to another task too.
    pub fn run(&mut self, tasks: &[ExpertTask<'_>], inputs: &[f32], outputs: &mut [f32]) {
        let Some(first) = tasks.first() else { return };
        let (width, out_width) = (first.up.cols, first.down.rows);
        assert!(width > 0 && out_width > 0, "an expert cannot be empty");
        let rows = tasks.iter().map(|task| task.rows.end).max().unwrap_or(0);
        assert!(rows <= inputs.len() / width && rows <= outputs.len() / out_width, "a task's rows are out of bounds");
        self.owned.clear();
        self.owned.resize(rows, false);
        let mut intermediate = 0;
        for ExpertTask { gate, up, down, biases, rows, .. } in tasks {
            let shapes = [gate.rows, gate.cols, up.cols, down.rows, down.cols];
            assert!(up.rows > 0 && shapes == [up.rows, width, width, out_width, up.rows], "experts' shapes disagree");
            let heights = [up.rows, up.rows, down.rows];
            assert!(biases.is_none_or(|biases| biases.map(<[f32]>::len) == heights), "an expert's biases do not fit");
            assert!(rows.clone().all(|row| !std::mem::replace(&mut self.owned[row], true)), "tasks share a row");
            intermediate = intermediate.max(up.rows);
        }
        let formats = tasks.iter().flat_map(|task| [task.gate.format, task.up.format, task.down.format]);
        let needed = experts::scratch_len(formats, rows, width, intermediate) + CACHE_LINE;
        if self.scratch.len() < needed {
            self.scratch = vec![0.0; needed.next_power_of_two()];
        }
        let aligned = self.scratch.as_ptr().align_offset(CACHE_LINE);
        let (inputs, scratch) = (Inputs::new(&inputs[..rows * width], width), &mut self.scratch[aligned..]);
        #[cfg(target_arch = "x86_64")]
        if let Some(bf16_matmul) = &mut self.bf16_matmul {
            bf16_matmul.forget_inputs();
            // SAFETY: no two tasks own the same row, as checked above.
            return unsafe { experts::run(&mut self.pool, bf16_matmul, tasks, inputs, scratch, outputs) };
        }
        // SAFETY: no two tasks own the same row, as checked above.
        unsafe { experts::run(&mut self.pool, &self.isa, tasks, inputs, scratch, outputs) };
    }

    /// The results for made-up experts that reach every tile and tail, for each format that has kernels of its own.
    fn probe(&mut self) -> Vec<Vec<f32>> {
        let (mut noise, rows) = (Noise::default(), 23);
        let formats = Format::ALL.iter().filter(|&&format| has_decoder(format) || integer::takes(format));
        let probe = |&format: &Format| {
            let width = 165usize.next_multiple_of(format.block_cols());
            let mlp =
                noise.mlp([format, format, if format.block_cols() == 1 { format } else { Format::F32 }], width, 38);
            let tasks = [0..1, 1..3, 3..6, 6..10, 10..15, 15..rows].map(|rows| ExpertTask::new(&mlp, rows));
            let mut outputs = vec![0.0; rows * width];
            self.run(&tasks, &noise.values(rows * width), &mut outputs);
            outputs
        };
        formats.map(probe).collect()
    }
}

/// Whether no value is off by more than 1e-4 of the largest.
fn agree((found, wanted): (&Vec<f32>, &Vec<f32>)) -> bool {
    let limit = 1e-4 * wanted.iter().fold(0.0, |largest, value| value.abs().max(largest));
    found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() <= limit)
}

#[cfg(test)]
mod tests {
    use spillway_ir::{Activation, Mlp};

    use super::*;

    fn times(mlp: &Mlp, which: usize, input: &[f64]) -> Vec<f64> {
        let matrix = mlp.matrices()[which];
        let mut weights = vec![0.0; matrix.cols];
        let row = |row| {
            matrix.view().decode_row(row, &mut weights);
            let bias = mlp.biases.as_ref().map_or(0.0, |biases| f64::from(biases[which][row]));
            bias + weights.iter().zip(input).map(|(&weight, input)| f64::from(weight) * input).sum::<f64>()
        };
        (0..matrix.rows).map(row).collect()
    }

    fn expert(mlp: &Mlp, input: &[f32]) -> Vec<f64> {
        let input: Vec<f64> = input.iter().map(|&value| value.into()).collect();
        let activate = |(gate, up): (f64, f64)| match mlp.activation {
            Activation::Silu => gate / (1.0 + (-gate).exp()) * up,
            Activation::Clamped { alpha, limit } => {
                let (gate, up) = (gate.min(limit.into()), up.clamp((-limit).into(), limit.into()));
                gate / (1.0 + (-f64::from(alpha) * gate).exp()) * (up + 1.0)
            }
            Activation::GeluTanh => 0.5 * gate * (1.0 + (0.797_884_56 * (gate + 0.044715 * gate.powi(3))).tanh()) * up,
            Activation::SquaredRelu => up.max(0.0).powi(2),
        };
        let pairs = times(mlp, 0, &input).into_iter().zip(times(mlp, 1, &input));
        times(mlp, 2, &pairs.map(activate).collect::<Vec<_>>())
    }

    #[test]
    fn the_fastest_variant_passes_its_check() {
        assert_eq!(ExpertRunner::new(None, None).unwrap().variant(), ExpertRunner::variants()[0]);
    }

    #[test]
    fn unlike_experts_in_any_order_match_plain_arithmetic_on_any_number_of_threads() {
        let (mut noise, width) = (Noise::default(), 200);
        let experts = [
            (noise.mlp([Format::Fp8Block; 3], width, 150), 20..21),
            (noise.mlp([Format::Bf16; 3], width, 7), 0..17),
            (noise.mlp([Format::F32; 3], width, 64), 3..3),
            (noise.mlp([Format::F16; 3], width, 260), 18..20),
        ];
        check(&experts, &noise.values(21 * width));
    }

    #[test]
    fn every_format_mixes_with_others_and_takes_biases_and_the_clamped_activation() {
        let mut noise = Noise::default();
        for index in 0..Format::ALL.len() {
            let formats = [0, 7, 12].map(|offset| Format::ALL[(index + offset) % Format::ALL.len()]);
            let plain = noise.mlp(formats, 256, 256);
            let biases = Some([(); 3].map(|()| noise.values(256).into()));
            let clamped = Mlp { biases, activation: Activation::Clamped { alpha: 1.702, limit: 0.9 }, ..plain.clone() };
            check(&[(plain, 6..7), (clamped, 0..5)], &noise.values(7 * 256));
        }
    }

    #[test]
    fn experts_may_have_gelu_or_no_gate() {
        let mut noise = Noise::default();
        let [gated, other] = [Format::Bf16, Format::Q8_0].map(|format| noise.mlp([format; 3], 96, 160));
        let gelu = Mlp { activation: Activation::GeluTanh, ..gated };
        check(&[(gelu, 0..2), (Mlp::ungated(other.up, other.down), 2..7)], &noise.values(7 * 96));
    }

    fn check(experts: &[(Mlp, std::ops::Range<usize>)], inputs: &[f32]) {
        let width = experts[0].0.up.cols;
        let tasks: Vec<_> = experts.iter().map(|(mlp, rows)| ExpertTask::new(mlp, rows.clone())).collect();
        let mut wanted = vec![7.0; inputs.len()];
        for (mlp, row) in experts.iter().flat_map(|(mlp, rows)| rows.clone().map(move |row| (mlp, row))) {
            wanted[row * width..][..width].copy_from_slice(&expert(mlp, &inputs[row * width..][..width]));
        }
        // Rounding to bf16 has a test of its own.
        let rounds = |variant| Isa::named(variant).is_err() && width.is_multiple_of(spillway_ir::FP8_BLOCK);
        for variant in ExpertRunner::variants().into_iter().filter(|&variant| !rounds(variant)) {
            let [alone, together] = [1, 5].map(|threads| {
                let mut outputs = vec![7.0; inputs.len()];
                ExpertRunner::with_variant(Some(threads), variant).unwrap().run(&tasks, inputs, &mut outputs);
                outputs
            });
            assert_eq!(alone, together);
            for (&found, wanted) in alone.iter().zip(&wanted) {
                assert!((f64::from(found) - wanted).abs() < 1e-3, "{variant}: {found} is not {wanted}");
            }
        }
    }

    #[test]
    fn whole_blocks_err_no_more_than_rounding_the_hidden_activations_allows() {
        let (mut noise, width) = (Noise::default(), 384);
        let experts = [(Format::Fp8Block, 128), (Format::Fp8Row, 256)]
            .map(|(format, intermediate)| noise.mlp([format; 3], width, intermediate));
        for variant in ExpertRunner::variants() {
            let mut runners = [1, 5].map(|threads| ExpertRunner::with_variant(Some(threads), variant).unwrap());
            // One buffer serves every call, so that activations kept from the call before would show.
            let mut inputs = vec![0.0; 40 * width];
            for tokens in [[1, 0], [1, 0], [1, 1], [2, 1], [3, 4], [5, 16], [1, 17], [35, 2]] {
                inputs.copy_from_slice(&noise.bf16_values(40 * width));
                let rows = [0..tokens[0], tokens[0]..tokens[0] + tokens[1]];
                let tasks: Vec<_> =
                    experts.iter().zip(rows.clone()).map(|(mlp, rows)| ExpertTask::new(mlp, rows)).collect();
                let [alone, together] = runners.each_mut().map(|runner| {
                    let mut outputs = vec![7.0; inputs.len()];
                    runner.run(&tasks, &inputs, &mut outputs);
                    outputs
                });
                assert_eq!(alone, together);
                assert!(alone[rows[1].end * width..].iter().all(|&value| value == 7.0));
                for (mlp, row) in experts.iter().zip(rows).flat_map(|(mlp, rows)| rows.map(move |row| (mlp, row))) {
                    let wanted = expert(mlp, &inputs[row * width..][..width]);
                    let errors =
                        wanted.iter().zip(&alone[row * width..]).map(|(wanted, &found)| wanted - f64::from(found));
                    let error = errors.map(|x| x * x).sum::<f64>() / wanted.iter().map(|x| x * x).sum::<f64>();
                    assert!(error.sqrt() < 1.0 / 256.0, "{variant} {tokens:?}: row {row} is off by {}", error.sqrt());
                }
            }
        }
    }

    #[test]
    #[should_panic(expected = "tasks share a row")]
    fn tasks_cannot_share_a_row() {
        let mlp = Noise::default().mlp([Format::F32; 3], 2, 2);
        let tasks = [ExpertTask::new(&mlp, 0..2), ExpertTask::new(&mlp, 1..3)];
        ExpertRunner::new(Some(1), None).unwrap().run(&tasks, &[0.0; 6], &mut [0.0; 6]);
    }
}
