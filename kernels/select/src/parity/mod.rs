//! Holds every kernel candidate of a device against the reference, on synthetic weights.

pub(crate) mod cases;
mod cells;
mod families;
mod fp8_cache;
pub(crate) mod hyper_connection;
mod latent;
pub mod models;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use spillway_ir::{Candidate, Choices, Device, ExpertSettings, KernelKey, PORTABLE, Program, Strategy};
use wildmatch::WildMatch;

use crate::Reason;
use crate::probe::{Probe, RESIDENT};
use crate::selection::{by_kernel, fastest, kernel_name};
use cells::Gap;

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// A glob over a check's name, its kernel's name or the bare variant.
    pub filter: Option<String>,
    /// Adds a large model's real widths and long contexts to the small shapes.
    pub full: bool,
}

/// One kernel on one case.
#[derive(Debug, Clone, Serialize)]
pub struct Check {
    /// `kernel/case`, and `/placement` for a GPU's experts: `cuda.experts.bf16.portable/odd/hybrid-evicting`.
    pub name: String,
    /// The largest relative error of a row, if the check passed.
    pub error: Option<f64>,
    pub tolerance: Option<f64>,
    /// What went wrong, if it did not.
    pub failure: Option<String>,
}

/// A candidate that declined every case, and so is untested here.
#[derive(Debug, Clone, Serialize)]
pub struct Untested {
    pub kernel: String,
    pub reasons: BTreeSet<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub device: String,
    pub checks: Vec<Check>,
    pub untested: Vec<Untested>,
}

impl Report {
    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| check.failure.is_some())
    }

    /// Whether something ran and nothing failed.
    pub fn passed(&self) -> bool {
        !self.checks.is_empty() && self.failures().next().is_none()
    }
}

/// Runs the suite, and calls `progress` after each check.
pub fn run(device: &dyn Device, options: &Options, progress: &mut dyn FnMut(&Check)) -> Report {
    let info = device.info();
    let filter = WildMatch::new(options.filter.as_deref().unwrap_or("*"));
    let (mut checks, mut tested) = (Vec::new(), BTreeSet::new());
    let mut declined: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    let cases = Vec::from_iter(cases::quick().into_iter().chain(options.full.then(cases::full).into_iter().flatten()));
    for Gap { kernel, variant, case, reason } in cells::gaps(device, &cases) {
        let name = format!("{kernel}/{case}");
        if [&name, &format!("{name}/resident"), &kernel, variant].into_iter().any(|text| filter.matches(text)) {
            let check = Check { name, error: None, tolerance: None, failure: Some(format!("missing: {reason}")) };
            progress(&check);
            checks.push(check);
        }
    }
    for case in cases {
        let mut probe = None;
        for (key, Candidate { variant, unsuited }, choices) in candidates_of(device, &case.program) {
            let kernel = kernel_name(info.family, &key, variant);
            let wanted = filter.matches(&kernel) || filter.matches(variant);
            if let Some(reason) = unsuited {
                if wanted {
                    declined.entry(kernel).or_default().insert(reason);
                }
                continue;
            }
            for (placement, experts) in placements(&case.program, info.memory.is_some()) {
                let name = format!("{kernel}/{}{placement}", case.name);
                if !wanted && !filter.matches(&name) {
                    continue;
                }
                let probe = probe.get_or_insert_with(|| Probe::new(case.program.clone(), case.coverage)).as_ref();
                let tolerance = probe.ok().map(|probe| probe.tolerance);
                let outcome = probe.map_err(|error| Reason::from(error.clone()));
                let outcome = outcome.and_then(|probe| probe.check(device, &choices, experts, None));
                let (error, failure) = (outcome.as_ref().ok().copied(), outcome.err().map(|fault| fault.to_string()));
                let check = Check { name, error, tolerance, failure };
                progress(&check);
                checks.push(check);
            }
            tested.insert(kernel);
        }
    }
    declined.retain(|kernel, _| !tested.contains(kernel));
    let untested = declined.into_iter().map(|(kernel, reasons)| Untested { kernel, reasons }).collect();
    Report { device: format!("{} ({})", info.id, info.name), checks, untested }
}

/// Each candidate for a lone op. A whole model runs on the fastest kernels that suit it, and on the portable ones.
fn candidates_of(device: &dyn Device, program: &Program) -> Vec<(KernelKey, Candidate, Choices)> {
    if let [op] = &program.ops[..] {
        let alone = |candidate: Candidate| {
            let choices = Choices([(op.key(), candidate.variant)].into());
            (op.key(), candidate, choices)
        };
        return device.candidates(op).into_iter().map(alone).collect();
    }
    let kernels = by_kernel(program);
    let weights = kernels.keys().find(|key| matches!(key.op, "experts" | "feed"));
    let key = KernelKey { op: "model", format: weights.map(|key| key.format.clone()).unwrap_or_default() };
    [("fastest", fastest(device, program)), (PORTABLE, Choices::default())]
        .map(|(variant, choices)| (key.clone(), Candidate { variant, unsuited: None }, choices))
        .into()
}

/// The ways to place a program's experts, each with the suffix that names it.
fn placements(program: &Program, has_own_memory: bool) -> Vec<(&'static str, ExpertSettings)> {
    use Strategy::{Cpu, Hybrid, Offload};
    if !has_own_memory || program.expert_count() == 0 {
        return vec![("", RESIDENT)];
    }
    let half = program.expert_count().div_ceil(2);
    let bytes: usize = program.moes().flat_map(|moe| &moe.experts).map(|mlp| mlp.bytes()).sum();
    let with = |strategy, cache_slots, pin_limit| ExpertSettings { strategy, cache_slots, pin_limit, ram_bytes: 0 };
    vec![
        ("/resident", RESIDENT),
        ("/offload-evicting", with(Offload, half, None)),
        ("/offload-one-slot", with(Offload, 1, None)),
        ("/offload-unpinned", with(Offload, half, Some(0))),
        ("/hybrid-evicting", with(Hybrid, half, None)),
        ("/hybrid-one-slot", with(Hybrid, 1, None)),
        ("/hybrid-half-pinned", with(Hybrid, half, Some(bytes as u64 / 2))),
        ("/cpu", with(Cpu, 0, None)),
    ]
}
