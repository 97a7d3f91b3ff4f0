//! Runs a program on a device and holds its numbers against the reference.

mod compare;
mod expect;
mod fp8_ties;
mod script;
mod selection;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use spillway_ir::{
    Backend, BackendConfig, Batch, Choices, Device, Error, ExpertSettings, Noise, Op, PAGE_TOKENS, Program, Result,
    SampledToken, Strategy, Token,
};

use crate::reference::Logits;
use crate::{Reason, Reference};
use expect::CaseBuilder;
pub use expect::Ports;
use script::{MAX_SEQUENCES, Script};

/// How much a probe covers.
#[derive(Clone, Copy)]
pub struct Coverage {
    /// Different rows for an op without state. A prime keeps equal rows from lining up with a kernel's tiles.
    pub distinct_rows: usize,
    /// Further tokens in one sequence.
    pub long: usize,
    /// Starts with a request whose inputs are NaN. It must not harm the one that inherits its page and state slot.
    pub poison: bool,
    /// Only one step of each size, for an op without state whose other paths are probed elsewhere.
    pub brief: bool,
    /// Only decode steps of one to four sequences.
    pub few: bool,
    /// Further steps, so that every class of batch size that has a kernel of its own comes up.
    pub every_size: bool,
    /// Inputs far above and below the range of f16, with outliers.
    pub outliers: bool,
    /// RoPE positions that fall behind the cache positions, further with each step.
    pub rope_offsets: bool,
}

/// A batch, what is written for it, and what must come of it.
struct Step {
    batch: Batch,
    /// One for each input port, as `before` and `after` are for each output.
    input: Vec<Vec<f32>>,
    /// Noise in the output buffer, so that values which are left unwritten or wrongly added to show.
    before: Vec<Vec<f32>>,
    after: Vec<Vec<f32>>,
    /// One for each sample request.
    logits: Vec<Arc<Logits>>,
}

impl Step {
    fn launch(&self, ports: &Ports, backend: &mut dyn Backend) -> Result<()> {
        let outputs = ports.outputs.iter().map(|(buf, _)| buf).zip(&self.before);
        outputs
            .chain(ports.inputs.iter().zip(&self.input))
            .try_for_each(|(&buf, values)| backend.write(buf, values))?;
        backend.launch(&self.batch)
    }

    fn read(&self, ports: &Ports, backend: &mut dyn Backend) -> Result<Vec<Vec<f32>>> {
        ports.outputs.iter().map(|&(buf, _)| backend.read(buf, self.batch.tokens.len())).collect()
    }

    fn runs_ahead(&self) -> bool {
        matches!(self.batch.tokens[0], Token::Slot(_))
    }
}

/// A program with seeded steps and the reference's results, ready for any number of kernels.
pub struct Probe {
    program: Arc<Program>,
    config: BackendConfig,
    steps: Vec<Step>,
    pub tolerance: f64,
}

impl Probe {
    /// `program` is a few neighbouring ops, or runs from `Embed` to `Sample`.
    pub fn new(program: Arc<Program>, coverage: Coverage) -> Result<Self> {
        let mut noise = Noise::new(1);
        let script = Script::new(coverage, &mut noise).with_windows(&program.windows());
        let has_images = program.ops.iter().any(|op| match op {
            Op::Attention(op) => op.images != Default::default(),
            _ => matches!(op, Op::ImageEmbed(_)),
        });
        let Script { steps, pages, .. } = if has_images { script.with_images() } else { script };
        let rows = steps.iter().map(|batch| batch.sequences.iter().map(|sequence| sequence.rows).sum());
        let config = BackendConfig {
            max_num_batched_tokens: rows.fold(coverage.distinct_rows, usize::max),
            elastic_tokens: 0,
            sequences: MAX_SEQUENCES,
            state_slots: 2 * MAX_SEQUENCES,
            pages,
            elastic_pages: 0,
            deterministic: false,
            experts: RESIDENT,
            cpu_threads: None,
        };
        let reference = Reference.load(program.clone(), &config, &Choices::default(), &|_, _| ())?;
        let index_dim = match &program.ops[..] {
            [Op::Attention(op)] => op.index_dim(),
            [Op::TokenIndexer(op)] => op.dim(),
            _ => 0,
        };
        let builder = CaseBuilder {
            program: &program,
            reference,
            noise,
            outliers: coverage.outliers,
            index_keys: vec![0.0; pages * PAGE_TOKENS * index_dim],
        };
        let treats_rows_alike = |op: &Op| op.table().is_none() && op.caches().is_empty() && !op.is_recurrent();
        let mut steps = match !has_images && program.ops.iter().all(treats_rows_alike) {
            true => builder.pooled(steps, coverage.distinct_rows)?,
            false => builder.in_order(steps)?,
        };
        let finite = |step: &Step| {
            step.after.iter().flatten().all(|value| value.is_finite())
                && step.logits.iter().all(|row| row.log_total.is_finite())
        };
        if !steps.iter().all(finite) {
            let op = &program.ops[0];
            let names = Vec::from_iter(op.dense_matrices().iter().filter_map(|matrix| matrix.names.last().cloned()));
            let place = if names.is_empty() { String::new() } else { format!(", at or near {}", names.join(", ")) };
            let reason = format!("the model's {} weights give NaN or infinity{place}", op.name());
            return Err(Error::unavailable(reason, "download or convert the checkpoint again"));
        }
        if coverage.poison {
            steps[0].input.iter_mut().for_each(|values| values.fill(f32::NAN));
        }
        Ok(Self { tolerance: compare::tolerance(&program), program, config, steps })
    }

    /// Has [`Self::check`] load the program as [`BackendConfig::deterministic`] says.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { config: BackendConfig { deterministic, ..self.config }, ..self }
    }

    /// Has [`Self::check`] take all pages but one from the expert cache.
    pub fn with_elastic_pages(self) -> Self {
        Self { config: BackendConfig { elastic_pages: self.config.pages - 1, ..self.config }, ..self }
    }

    /// Returns the largest error, which is within the tolerance.
    pub fn check(
        &self,
        device: &dyn Device,
        choices: &Choices,
        experts: ExpertSettings,
        cpu_threads: Option<usize>,
    ) -> std::result::Result<f64, Reason> {
        let run = || self.run(&mut *self.load(device, choices, experts, cpu_threads)?);
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(Reason::Failed("it panicked".into())))
    }

    fn load(
        &self,
        device: &dyn Device,
        choices: &Choices,
        experts: ExpertSettings,
        cpu_threads: Option<usize>,
    ) -> Result<Box<dyn Backend>> {
        let config = BackendConfig { experts, cpu_threads, ..self.config };
        let mut backend = device.load(self.program.clone(), &config, choices, &|_, _| ())?;
        if config.elastic_pages > 0 {
            backend.set_elastic_pages(config.elastic_pages)?;
        }
        Ok(backend)
    }

    /// Runs every step, whatever comes of it.
    #[cfg(test)]
    pub fn launch_all(&self, device: &dyn Device, choices: &Choices) -> Result<()> {
        let (ports, mut backend) = (Ports::of(&self.program), self.load(device, choices, RESIDENT, None)?);
        self.steps
            .iter()
            .try_for_each(|step| step.launch(&ports, &mut *backend).and_then(|()| backend.collect()).map(drop))
    }

    fn run(&self, backend: &mut dyn Backend) -> std::result::Result<f64, Reason> {
        let (ports, mut worst) = (&Ports::of(&self.program), 0.0);
        for (index, step) in self.steps.iter().enumerate() {
            if !step.runs_ahead() {
                step.launch(ports, backend)?;
            }
            if let Some(next) = self.steps.get(index + 1).filter(|next| next.runs_ahead()) {
                next.launch(ports, backend)?;
            }
            let sampled = backend.collect()?;
            if step.input.iter().flatten().next().is_some_and(|value| value.is_nan()) {
                continue;
            }
            let output = step.read(ports, backend)?;
            let error = self.compare(step, ports, &output, &sampled).map_err(|reason| {
                let runs = step.batch.sequences.iter().map(|run| format!("{}@{}", run.rows, run.position));
                Reason::WrongNumbers(format!(
                    "{reason} in step {index} (rows@position: {})",
                    Vec::from_iter(runs).join(" ")
                ))
            })?;
            worst = error.max(worst);
        }
        Ok(worst)
    }

    fn compare(
        &self,
        step: &Step,
        ports: &Ports,
        output: &[Vec<f32>],
        sampled: &[SampledToken],
    ) -> std::result::Result<f64, String> {
        if !output.iter().map(Vec::len).eq(step.after.iter().map(Vec::len))
            || sampled.len() != step.batch.sample_requests.len()
        {
            return Err(format!("{} values and {} answers came back", output.concat().len(), sampled.len()));
        }
        let mut errors = Vec::new();
        for (port, (output, &(_, adds))) in output.iter().zip(&ports.outputs).enumerate() {
            let width = output.len() / step.batch.tokens.len();
            for row in 0..step.batch.tokens.len() {
                let span = row * width..(row + 1) * width;
                let base = adds.then(|| &step.before[port][span.clone()]);
                errors.push((row, compare::row_error(&output[span.clone()], &step.after[port][span], base)));
            }
        }
        let positions: Vec<usize> = step.batch.positions().collect();
        for (index, ((sample_request, logits), sampled)) in
            step.batch.sample_requests.iter().zip(&step.logits).zip(sampled).enumerate()
        {
            let asked = (sample_request, step.batch.processing(index));
            errors.push((
                sample_request.row,
                compare::sample_error(sampled, logits, asked, positions[sample_request.row], self.tolerance)?,
            ));
        }
        match errors.iter().find(|(_, error)| error.is_nan() || *error > self.tolerance) {
            Some((row, error)) => {
                Err(format!("error {error:.1e} against a tolerance of {:.1e} at row {row}", self.tolerance))
            }
            None => Ok(errors.iter().map(|&(_, error)| error).fold(0.0, f64::max)),
        }
    }
}

pub const RESIDENT: ExpertSettings =
    ExpertSettings { strategy: Strategy::Resident, cache_slots: 0, pin_limit: None, ram_bytes: 0 };

/// A program of this op alone, with buffers of its own.
pub fn alone(op: Op) -> Program {
    Program::isolate([op])
}
