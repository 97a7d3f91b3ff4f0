//! Chooses each kernel of a program: the first candidate that loads, launches and agrees with the reference, unless
//! on a GPU a later one that does is clearly faster. A fusion is a kernel too, whose candidates are to run its ops as
//! one or apart.

mod autotune;
mod rejection;
mod self_test;
#[cfg(test)]
mod tests;
pub(crate) mod timer;
mod tower;
mod tuning_cache;

use std::collections::BTreeMap;

use spillway_cpu::ExpertRunner;
use spillway_ir::{BackendConfig, Candidate, Choices, Device, Error, FUSED, KernelKey, Op, PORTABLE, Program, Result};
use wildmatch::WildMatch;

use self::autotune::Autotuner;
pub use self::rejection::{Reason, Rejection};
use self::self_test::SelfTests;
pub use self::tuning_cache::Tuning;
use self::tuning_cache::TuningCache;

/// The variant of a fusion that leaves its ops to their own kernels.
const UNFUSED: &str = "unfused";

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
    /// What the CPU is held to beside a GPU.
    host: Choices,
}

impl Selection {
    /// The variants to load, or why the program cannot run.
    pub fn choices(&self) -> Result<Choices> {
        let variants = self.kernels.iter().map(|kernel| {
            let variant = kernel.variant.ok_or_else(|| {
                let KernelKey { op, format } = &kernel.key;
                let reason = format!("no kernel is left for {op} on {format}: {}", describe(kernel.rejected.iter()));
                let remedy = if kernel.rejected.iter().any(|rejection| rejection.reason == Reason::Disabled) {
                    "narrow or remove --disable-kernels"
                } else {
                    "run `spillway parity` for details, update the driver, or choose another --device"
                };
                Error::unavailable(reason, remedy)
            })?;
            Ok((kernel.key.clone(), variant))
        });
        variants.chain(self.host.0.clone().into_iter().map(Ok)).collect::<Result<_>>().map(Choices)
    }

    /// Why the program runs on slower kernels than this device has, if it does.
    pub fn degraded(&self) -> Option<String> {
        let lost: Vec<_> = self.kernels.iter().flat_map(|kernel| &kernel.rejected).filter(|r| r.degrades).collect();
        (!lost.is_empty()).then(|| format!("serving on fallback kernels: {}", describe(lost.into_iter())))
    }
}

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

/// A program's runs of neighbouring ops by the kernel that could fuse them.
pub(crate) fn by_fusion<'a>(
    device: &dyn Device,
    program: &'a Program,
    choices: &Choices,
) -> BTreeMap<KernelKey, Vec<&'a [Op]>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for run in (0..program.ops.len()).map(|index| program.run_from(index)) {
        for fusion in device.fusions(run, choices) {
            groups.entry(fusion.key).or_default().push(&run[..fusion.ops]);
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
    if let Some(tower) = program.tower() {
        let of_tower = fastest(device, &Program { ops: tower.ops().cloned().collect(), ..Program::default() });
        choices.0.extend(of_tower.0.into_iter().map(|(key, variant)| (key.in_tower(), variant)));
    }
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
    let head = &program.ops[program.draft_head()];
    let disabled: Vec<_> = disabled.iter().map(|glob| WildMatch::new(glob)).collect();
    let identity = device.identity().filter(|_| !config.deterministic);
    let mut selector = Selector {
        family: device.info().family,
        unmatched: disabled.clone(),
        disabled,
        tuning_cache: identity.map(|device| TuningCache::open(device, tuning)),
    };

    let host = if device.info().memory.is_some() { selector.choose_for_host(program)? } else { Choices::default() };

    let mut ranked = Vec::new();
    for (key, ops) in by_kernel(program) {
        let candidates = candidates(device, &ops);
        let has_alternatives = candidates.iter().any(|candidate| candidate.variant != PORTABLE);
        let rank = (!has_alternatives, !matches!(ops[0], Op::Linear(_)), !matches!(ops[0], Op::Moe(_)));
        let runs = ops.into_iter().map(std::slice::from_ref);
        let self_tests = SelfTests::new(device, config, head, key, host.clone(), runs);
        ranked.push((rank, selector.choose(self_tests, &candidates)?));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    let mut kernels = Vec::from_iter(ranked.into_iter().map(|(_, kernel)| kernel));

    let mut choices = host.clone();
    choices.0.extend(kernels.iter().filter_map(|kernel| Some((kernel.key.clone(), kernel.variant?))));
    let candidates = [FUSED, UNFUSED].map(|variant| Candidate { variant, unsuited: None });
    for (key, runs) in by_fusion(device, program, &choices) {
        kernels.push(selector.choose(SelfTests::new(device, config, head, key, choices.clone(), runs), &candidates)?);
    }
    if let Some(tower) = program.tower() {
        kernels.extend(selector.choose_for_tower(device, tower, config)?);
    }
    let warning = |glob| format!("--disable-kernels {glob} matches none of this model's kernels on this device");
    Ok(Selection { kernels, warnings: selector.unmatched.iter().map(warning).collect(), host })
}

struct Selector {
    family: &'static str,
    disabled: Vec<WildMatch>,
    /// The globs that no candidate has matched so far.
    unmatched: Vec<WildMatch>,
    /// `None` if nothing is to be timed.
    tuning_cache: Option<TuningCache>,
}

impl Selector {
    /// The CPU's instruction set beside a GPU, if a glob rules out any of its expert kernels.
    fn choose_for_host(&mut self, program: &Program) -> Result<Choices> {
        let keys = Vec::from_iter(program.ops.iter().filter(|op| matches!(op, Op::Moe(_))).map(Op::key));
        let matches = |glob: &WildMatch, variant: &str| {
            variant != PORTABLE
                && keys.iter().any(|key| glob.matches(variant) || glob.matches(&kernel_name("cpu", key, variant)))
        };
        let matches_any = |glob: &WildMatch| ExpertRunner::variants().into_iter().any(|variant| matches(glob, variant));
        if !self.disabled.iter().any(matches_any) {
            return Ok(Choices::default());
        }
        self.unmatched.retain(|glob| !matches_any(glob));
        ExpertRunner::fastest(|variant| !self.disabled.iter().any(|glob| matches(glob, variant))).map(Choices::for_host)
    }

    /// The first candidate that passes its self-test, or a later one that is clearly faster.
    fn choose(&mut self, mut self_tests: SelfTests<'_>, candidates: &[Candidate]) -> Result<Kernel> {
        let key = self_tests.key.clone();
        let name = |variant| kernel_name(self.family, &key, variant);
        // Running apart is no kernel of its own, and so cannot be disabled.
        let matches =
            |glob: &WildMatch, variant| variant != UNFUSED && (glob.matches(&name(variant)) || glob.matches(variant));
        self.unmatched.retain(|glob| !candidates.iter().any(|candidate| matches(glob, candidate.variant)));
        let ruled_out = |candidate: &Candidate| match &candidate.unsuited {
            Some(why) => Some(Reason::Unsuited(why.clone())),
            None => self.disabled.iter().any(|glob| matches(glob, candidate.variant)).then_some(Reason::Disabled),
        };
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
        if let (Some(first), Some(tuning_cache)) = (chosen, &mut self.tuning_cache) {
            let (winner, losers) = Autotuner { self_tests, first, later_candidates }.tune(tuning_cache)?;
            let lost = |(variant, reason)| Rejection { name: name(variant), reason, degrades: false };
            rejected.extend(losers.into_iter().map(lost));
            chosen = Some(winner);
        }
        Ok(Kernel { chosen: chosen.map(name), key, rejected, variant: chosen })
    }
}
