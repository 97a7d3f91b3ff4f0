//! Checkpoints written in another format or precision.
//!
//! A [`CanonicalModel`] is a model's canonical weights. A target lays them out as files of [parts](part::Part), and asks the
//! [`Planner`] for each tensor's type; that reads no weights. The parts are then made on all cores in a hidden folder,
//! which takes its name last.

pub mod canonical;
pub mod encode;
mod error;
pub mod folder;
mod ftw;
mod gguf;
mod lora;
pub mod output;
pub mod part;
pub mod plan;
mod q4nx;

pub mod safetensors;
mod staging;
pub mod verify;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use spillway_checkpoint::views;
use spillway_ir::Format;

pub use canonical::CanonicalModel;
pub use error::{Error, Result};
pub use plan::{Plan, Planner, Rule};

use crate::part::File;
use crate::plan::PlannedFile;
use crate::staging::{Destination, Staging};

/// Gives the output's files. The last is one without which nothing loads.
type LayOut = fn(&CanonicalModel, &mut Planner<'_>) -> Result<Vec<File>>;

/// By `--format`: the type of most matrices, and how the files are laid out.
const TARGETS: &[(&str, Format, LayOut)] = &[
    ("bf16", Format::Bf16, safetensors::lay_out),
    ("f16", Format::F16, safetensors::lay_out),
    ("fp8-block", Format::Fp8Block, safetensors::lay_out),
    ("nvfp4", Format::Nvfp4, safetensors::lay_out),
    ("mxfp4", Format::Mxfp4, safetensors::lay_out),
    ("q8_0", Format::Q8_0, gguf::lay_out),
    ("q6_k", Format::Q6K, gguf::lay_out),
    ("q5_k", Format::Q5K, gguf::lay_out),
    ("q5_1", Format::Q5_1, gguf::lay_out),
    ("q5_0", Format::Q5_0, gguf::lay_out),
    ("q4_k", Format::Q4K, gguf::lay_out),
    ("q4_1", Format::Q4_1, gguf::lay_out),
    ("q4_0", Format::Q4_0, gguf::lay_out),
    ("gguf-bf16", Format::Bf16, gguf::lay_out),
    ("gguf-f16", Format::F16, gguf::lay_out),
    ("gguf-f32", Format::F32, gguf::lay_out),
    ("q4nx", Format::Q4_1, q4nx::lay_out),
    ("ftw-bf16", Format::Bf16, ftw::lay_out),
    ("ftw-fp8-block", Format::Fp8Block, ftw::lay_out),
    ("ftw-nvfp4", Format::Nvfp4, ftw::lay_out),
];

/// The values of [`Options::format`].
pub fn formats() -> impl Iterator<Item = &'static str> {
    targets().map(|(name, ..)| name)
}

fn targets() -> impl Iterator<Item = (&'static str, Format, LayOut)> {
    TARGETS.iter().copied().chain(gguf::MIXES.map(|(name, main, _)| (name, main, gguf::lay_out as LayOut)))
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub format: String,
    /// The first that matches a tensor applies.
    pub rules: Vec<Rule>,
    /// Whether rules may break floors.
    pub allow_below_floor: bool,
    pub no_verify: bool,
    /// For `q4nx` alone.
    pub q4nx_order: Option<spillway_checkpoint::q4nx::Order>,
}

/// Hears from any thread how far a conversion is.
pub trait Progress: Sync {
    /// A stage, such as `writing`, begins, and has `total` units of work.
    fn start(&self, stage: &str, total: u64);
    fn advance(&self, done: u64);
}

/// For when nobody watches.
impl Progress for () {
    fn start(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
}

/// What a finished conversion has found.
#[derive(Debug, Clone, Serialize)]
pub struct Outcome {
    /// `None` with [`Options::no_verify`].
    pub verification: Option<verify::Report>,
}

/// A conversion that has been planned, and has touched nothing.
pub struct Conversion {
    pub source: CanonicalModel,
    pub options: Options,
    pub plan: Plan,
    files: Vec<File>,
    staging: Mutex<Option<Staging>>,
}

impl Conversion {
    pub fn plan(source: CanonicalModel, options: Options) -> Result<Self> {
        let target = targets().find(|(name, ..)| name.eq_ignore_ascii_case(&options.format));
        let (name, format, lay_out) = target.ok_or_else(|| {
            Error::new(format_args!("the format must be one of {}", Vec::from_iter(formats()).join(", ")))
        })?;
        if options.q4nx_order.is_some() && name != "q4nx" {
            return Err(Error::new("--q4nx-order goes with --format q4nx only"));
        }
        let mut planner = Planner::new(format, &options);
        if let Some(why) = &source.draft_head_error {
            planner.note(format_args!("the draft head is left out: {why}"));
        }
        for tensor in source.checkpoint.vision_tower().unwrap_or_default() {
            planner.skip(&tensor.name, "a vision tower is copied or left out, and never converted");
        }
        let files = lay_out(&source, &mut planner)?;
        let mut plan = Plan {
            architecture: source.schema().model_type.into(),
            format: name.into(),
            files: files.iter().map(|file| PlannedFile { name: file.name.clone(), bytes: file.size() }).collect(),
            bytes: files.iter().map(File::size).sum(),
            ..planner.finish()?
        };
        if plan.tensors.iter().any(|it| it.from != it.to && !it.from.is_float() && !it.to.is_float()) {
            plan.notes.push("the source is quantized already, so the errors of the two formats add up".into());
        }
        plan.notes.extend(
            source.precision_warning.iter().map(|why| format!("no format restores what the source has lost: {why}")),
        );
        Ok(Self { source, options, plan, files, staging: Mutex::default() })
    }

    /// Refuses a path that is taken, or whose disk has too little room. If it names a file, so does the plan.
    pub fn check(&mut self, out: &Path) -> Result<()> {
        if let Some(name) = Destination::check(out, &self.source.path, &self.plan)?.file_name() {
            self.plan.files[0].name = name;
        }
        Ok(())
    }

    /// Writes the output. The folder gets all of it, or nothing.
    pub fn run(&self, out: &Path, progress: &dyn Progress) -> Result<Outcome> {
        let destination = Destination::check(out, &self.source.path, &self.plan)?;
        self.source.expect_filled()?;
        let staged = self.staging().insert(destination.stage()?).files();
        let outcome = self.fill(&staged, progress);
        // The lock is held until the files have moved, so that they are not abandoned halfway.
        let mut held = self.staging();
        let staging = held.take().ok_or_else(|| Error::new("interrupted"))?;
        let outcome = outcome?;
        staging.publish(self.files.iter().map(|file| file.name.as_str()))?;
        Ok(outcome)
    }

    fn fill(&self, staged: &Path, progress: &dyn Progress) -> Result<Outcome> {
        output::write(&self.files, staged, progress)?;
        // This reads only headers, so it is done even without verification.
        let written =
            CanonicalModel::open(staged).map_err(|why| Error::new(format_args!("the result would not load: {why}")))?;
        let verification = (!self.options.no_verify).then(|| verify::run(&self.source, &written, &self.plan, progress));
        Ok(Outcome { verification: verification.transpose()? })
    }

    /// Removes what a run on another thread has written, which then fails. It says whether one was under way.
    pub fn abandon(&self) -> bool {
        self.staging().take().is_some()
    }

    fn staging(&self) -> MutexGuard<'_, Option<Staging>> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
