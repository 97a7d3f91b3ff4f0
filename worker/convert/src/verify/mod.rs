//! Holds a checkpoint against the one that it was made from, both as the loader reads them.
//!
//! Each check finds what the others cannot. Settings such as a window show in no short run. A row that is wrong may
//! belong to a token or an expert that no prompt reaches. And tensors that are each as good as their type allows may
//! still add up to a model that ignores its prompt.

mod forward;
mod metadata;
mod outputs;
mod prompts;
mod settings;
mod tensors;
mod text;

pub use outputs::Outputs;
use serde::Serialize;
pub use tensors::TypeErrors;

use crate::canonical::{CanonicalModel, EMBEDDING};
use crate::plan::Plan;
use crate::{Error, Progress, Result};

#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    pub passed: bool,
    /// Why not.
    pub faults: Vec<String>,
    /// By the type that the output has them in.
    pub tensors: Vec<TypeErrors>,
    /// `None` if the models were not run.
    pub outputs: Option<Outputs>,
    /// What was not checked, and why.
    pub skipped: Vec<String>,
    pub warnings: Vec<String>,
}

/// Checks what a conversion has written. Any fault is an error, and so is any difference in the metadata.
pub fn run(source: &CanonicalModel, output: &CanonicalModel, plan: &Plan, progress: &dyn Progress) -> Result<Report> {
    let omitted = Vec::from_iter(plan.omitted.iter().map(|omission| omission.name.as_str()));
    let (report, differences) = check(source, output, &omitted, progress)?;
    if !report.passed || !differences.is_empty() {
        let why = [report.faults, differences].concat().join("; ");
        return Err(Error::new(format_args!("the result failed verification, and was not kept: {why}")));
    }
    Ok(report)
}

/// The output may lack the `omitted` weights. An error means that the source is unreadable.
pub fn compare(
    source: &CanonicalModel,
    output: &CanonicalModel,
    omitted: &[&str],
    progress: &dyn Progress,
) -> Result<Report> {
    let (mut report, differences) = check(source, output, omitted, progress)?;
    // Another's conversion often has a template or sampling defaults of its own, on purpose.
    report.warnings.extend(differences);
    Ok(report)
}

/// Also returns how their metadata differs.
fn check(
    source: &CanonicalModel,
    output: &CanonicalModel,
    omitted: &[&str],
    progress: &dyn Progress,
) -> Result<(Report, Vec<String>)> {
    let mut report = Report::default();
    report.faults.extend(settings::first_difference(&source.program, &output.program));
    let tokenizer = metadata::tokenizer(&source.metadata).ok();
    let differences = metadata::compare(&source.metadata, tokenizer.as_ref(), &output.metadata, &mut report);
    let runnable = tensors::compare(source, output, omitted, progress, &mut report)?;
    if runnable {
        let known = source.weight(EMBEDDING)?.matrix.rows.min(source.metadata.vocabulary).max(1);
        let prompts = prompts::choose(tokenizer.as_ref(), known as u32, &mut report);
        outputs::compare([source, output], &prompts, progress, &mut report)?;
    } else {
        report.skipped.push("the models were not run, since their tensors do not correspond".into());
    }
    report.passed = report.faults.is_empty();
    Ok((report, differences))
}
