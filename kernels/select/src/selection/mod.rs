//! Chooses each kernel of a program: the first candidate that loads, launches and agrees with the reference, unless
//! on a GPU a later one that does is clearly faster.

mod autotune;
mod self_test;
#[cfg(test)]
mod tests;
pub(crate) mod timer;
#[cfg(test)]
mod timing_tests;
mod tuning_cache;

use std::collections::BTreeMap;

use spillway_ir::{BackendConfig, Candidate, Choices, Device, Error, FUSED, KernelKey, Op, PORTABLE, Program, Result};
use wildmatch::WildMatch;

use self::autotune::Autotuner;
use self::self_test::SelfTests;
pub use self::tuning_cache::Tuning;
use self::tuning_cache::TuningCache;

/// The variant of a fusion that leaves its ops to their own kernels.
const UNFUSED: &str = "unfused";

/// A candidate that was passed over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    pub name: String,
    /// Starts with `unsuited`, `disabled`, `failed`, `wrong numbers`, `slower` or `no clear gain`.
    pub reason: String,
    /// False if the hardware or the shape rules the candidate out, or if one before it works.
    pub degrades: bool,
}

/// What selection found for one op and format.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kernel {
    pub key: KernelKey,
    /// The full name of the winner.
    pub chosen: Option<String>,
    pub rejected: Vec<Rejection>,
    variant: Option<&'static str>,
}

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Those with the most alternatives come first.
    pub kernels: Vec<Kernel>,
    /// One for each glob of `--disable-kernels` that matches no candidate.
    pub warnings: Vec<String>,
}

impl Selection {
    /// The variants to load, or why the program cannot run.
    pub fn choices(&self) -> Result<Choices> {
        let variants = self.kernels.iter().map(|kernel| {
            let variant = kernel.variant.ok_or_else(|| {
                let KernelKey { op, format } = &kernel.key;
                let reason = format!("no kernel is left for {op} on {format}: {}", describe(kernel.rejected.iter()));
                let remedy = if kernel.rejected.iter().any(|rejection| rejection.reason == DISABLED) {
                    "narrow or remove --disable-kernels"
                } else {
                    "run `spillway parity` for details, update the driver, or choose another --device"
                };
                Error::unavailable(reason, remedy)
            })?;
            Ok((kernel.key.clone(), variant))
        });
        variants.collect::<Result<_>>().map(Choices)
    }

    /// Why the program runs on slower kernels than this device has, if it does.
    pub fn degraded(&self) -> Option<String> {
        let lost: Vec<_> = self.kernels.iter().flat_map(|kernel| &kernel.rejected).filter(|r| r.degrades).collect();
        (!lost.is_empty()).then(|| format!("serving on fallback kernels: {}", describe(lost.into_iter())))
    }
}

const DISABLED: &str = "disabled by --disable-kernels";

fn describe<'a>(rejections: impl Iterator<Item = &'a Rejection>) -> String {
    rejections.map(|rejection| format!("{} ({})", rejection.name, rejection.reason)).collect::<Vec<_>>().join(", ")
}

pub(crate) fn kernel_name(family: &str, key: &KernelKey, variant: &str) -> String {
    format!("{family}.{}.{}.{variant}", key.op, key.format)
}

/// A program's ops by the kernel that runs them.
pub(crate) fn by_kernel(program: &Program) -> BTreeMap<KernelKey, Vec<&Op>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    program.ops.iter().for_each(|op| groups.entry(op.key()).or_default().push(op));
    groups
}

/// A program's neighbouring ops by the kernel that could fuse them.
pub(crate) fn by_fusion<'a>(
    device: &dyn Device,
    program: &'a Program,
    choices: &Choices,
) -> BTreeMap<KernelKey, Vec<[&'a Op; 2]>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pair in program.neighbours() {
        if let Some(key) = device.fusion(pair, choices) {
            groups.entry(key).or_default().push(pair);
        }
    }
    groups
}

/// The first candidate that suits each op, and every fusion, with no self-test.
pub fn fastest(device: &dyn Device, program: &Program) -> Choices {
    let first = |(key, ops): (_, Vec<_>)| {
        Some((key, candidates(device, &ops).into_iter().find(|candidate| candidate.unsuited.is_none())?.variant))
    };
    let mut choices = Choices(by_kernel(program).into_iter().filter_map(first).collect());
    let fusions = by_fusion(device, program, &choices);
    choices.0.extend(fusions.into_keys().map(|key| (key, FUSED)));
    choices
}

/// The candidates for ops that share a kernel. One that is unsuited to any of them is unsuited.
pub(crate) fn candidates(device: &dyn Device, ops: &[&Op]) -> Vec<Candidate> {
    let mut merged = device.candidates(ops[0]);
    for offered in ops[1..].iter().map(|op| device.candidates(op)) {
        for candidate in merged.iter_mut().filter(|candidate| candidate.unsuited.is_none()) {
            let same = offered.iter().find(|other| other.variant == candidate.variant);
            candidate.unsuited = same.map_or(Some("not offered for every shape".into()), |same| same.unsuited.clone());
        }
    }
    merged
}

/// Tries the candidates for each kernel of `program`, with its experts placed as `config` will have them.
///
/// A glob in `disabled` matches a full name (`cpu.linear.bf16.avx2`) or a bare variant (`avx2`). It is an error only if
/// the weights are unreadable or not finite; [`Selection::choices`] tells whether every kernel was found.
pub fn select(
    device: &dyn Device,
    program: &Program,
    config: &BackendConfig,
    disabled: &[String],
) -> Result<Selection> {
    select_with(device, program, config, disabled, &Tuning::default())
}

/// The same, with a say in where timings are remembered and whether they are trusted.
pub fn select_with(
    device: &dyn Device,
    program: &Program,
    config: &BackendConfig,
    disabled: &[String],
    tuning: &Tuning,
) -> Result<Selection> {
    program.check()?;
    let (family, head) = (device.info().family, &program.ops[program.draft_head()]);
    let disabled: Vec<_> = disabled.iter().map(|glob| WildMatch::new(glob)).collect();
    let (mut kernels, mut unmatched) = (Vec::new(), disabled.clone());
    let mut tuning_cache =
        device.identity().filter(|_| !config.deterministic).map(|device| TuningCache::open(device, tuning));
    let matches = |glob: &WildMatch, key: &KernelKey, variant: &str| {
        glob.matches(&kernel_name(family, key, variant)) || glob.matches(variant)
    };
    for (key, ops) in by_kernel(program) {
        let candidates = candidates(device, &ops);
        let name = |variant| kernel_name(family, &key, variant);
        unmatched.retain(|glob| !candidates.iter().any(|candidate| matches(glob, &key, candidate.variant)));
        let ruled_out = |Candidate { variant, unsuited }: &Candidate| match unsuited {
            Some(why) => Some(format!("unsuited: {why}")),
            None => disabled.iter().any(|glob| matches(glob, &key, variant)).then(|| DISABLED.to_owned()),
        };
        let mut self_tests = SelfTests::new(device, config, head, &ops);
        let (mut rest, mut rejected, mut chosen) = (candidates.iter(), Vec::new(), None);
        for candidate in rest.by_ref() {
            let fault =
                ruled_out(candidate).map_or_else(|| self_tests.fault(candidate.variant), |why| Ok(Some(why)))?;
            let Some(reason) = fault else {
                chosen = Some(candidate.variant);
                break;
            };
            rejected.push(Rejection { name: name(candidate.variant), reason, degrades: candidate.unsuited.is_none() });
        }
        let later_candidates = Vec::from_iter(rest.filter(|it| ruled_out(it).is_none()).map(|it| it.variant));
        if let (Some(first), Some(tuning_cache)) = (chosen, &mut tuning_cache) {
            let (winner, losers) = Autotuner { self_tests, first, later_candidates }.tune(tuning_cache)?;
            let lost = |(variant, reason)| Rejection { name: name(variant), reason, degrades: false };
            rejected.extend(losers.into_iter().map(lost));
            chosen = Some(winner);
        }
        let kernel = Kernel { key: key.clone(), chosen: chosen.map(name), rejected, variant: chosen };
        let alternatives = candidates.iter().any(|candidate| candidate.variant != PORTABLE);
        kernels.push(((!alternatives, kernel.key.op != "linear", kernel.key.op != "experts"), kernel));
    }
    kernels.sort_by_key(|(rank, _)| *rank);
    let mut kernels = Vec::from_iter(kernels.into_iter().map(|(_, kernel)| kernel));

    let choices = Choices(kernels.iter().filter_map(|kernel| Some((kernel.key.clone(), kernel.variant?))).collect());
    for (key, pairs) in by_fusion(device, program, &choices) {
        unmatched.retain(|glob| !matches(glob, &key, FUSED));
        let fault = if disabled.iter().any(|glob| matches(glob, &key, FUSED)) {
            Some(DISABLED.to_owned())
        } else {
            let mut choices = choices.clone();
            choices.0.insert(key.clone(), FUSED);
            self_test::fusion_fault(device, program, config, &pairs, &choices)?
        };
        let (name, variant) =
            (|variant| kernel_name(family, &key, variant), if fault.is_some() { UNFUSED } else { FUSED });
        let rejected = Vec::from_iter(fault.map(|reason| Rejection { name: name(FUSED), reason, degrades: true }));
        kernels.push(Kernel { chosen: Some(name(variant)), rejected, variant: Some(variant), key });
    }
    let warning = |glob| format!("--disable-kernels {glob} matches none of this model's kernels on this device");
    let warnings = unmatched.iter().map(warning).collect();
    Ok(Selection { kernels, warnings })
}
