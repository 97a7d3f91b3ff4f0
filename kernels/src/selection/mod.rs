//! Chooses each kernel of a program: the first candidate that loads, launches and agrees with the reference, unless
//! on a GPU a later one that does is clearly faster.

mod contest;
mod shrink;
pub(crate) mod stopwatch;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod timing_tests;
mod verdicts;

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;
use spillway_backend::{
    Candidate, Choices, Device, Error, ExpertSettings, KernelKey, Layout, Op, PORTABLE, Program, Result,
};
use wildmatch::WildMatch;

use self::contest::Contest;
pub use self::verdicts::Tuning;
use self::verdicts::Verdicts;
use crate::probe::{Effort, Probe, alone};

const EFFORT: Effort = Effort { distinct_rows: 7, long: 0, poison: false, brief: false, few: false };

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

/// Tries the candidates for each kernel of `program`, with its experts placed as `layout` will have them.
///
/// A glob in `disabled` matches a full name (`cpu.linear.bf16.avx2`) or a bare variant (`avx2`). It is an error only if
/// the weights are unreadable or not finite; [`Selection::choices`] tells whether every kernel was found.
pub fn select(device: &dyn Device, program: &Program, layout: &Layout, disabled: &[String]) -> Result<Selection> {
    select_with(device, program, layout, disabled, &Tuning::default())
}

/// The same, with a say in where timings are remembered and whether they are trusted.
pub fn select_with(
    device: &dyn Device,
    program: &Program,
    layout: &Layout,
    disabled: &[String],
    tuning: &Tuning,
) -> Result<Selection> {
    program.check()?;
    let (family, head) = (device.info().family, &program.ops[program.draft_head()]);
    let disabled: Vec<_> = disabled.iter().map(|glob| WildMatch::new(glob)).collect();
    let (mut kernels, mut unmatched) = (Vec::new(), disabled.clone());
    let mut verdicts = device.identity().filter(|_| !layout.deterministic).map(|device| Verdicts::open(device, tuning));
    for (key, ops) in by_kernel(program) {
        let candidates = candidates(device, &ops);
        let name = |variant| kernel_name(family, &key, variant);
        let matches = |glob: &WildMatch, variant| glob.matches(&name(variant)) || glob.matches(variant);
        unmatched.retain(|glob| !candidates.iter().any(|candidate| matches(glob, candidate.variant)));
        let ruled_out = |Candidate { variant, unsuited }: &Candidate| match unsuited {
            Some(why) => Some(format!("unsuited: {why}")),
            None => disabled.iter().any(|glob| matches(glob, variant)).then(|| DISABLED.to_owned()),
        };
        let mut trials = Trials { device, layout, head, shapes: shapes(&ops), probes: None };
        let (mut rest, mut rejected, mut chosen) = (candidates.iter(), Vec::new(), None);
        for candidate in rest.by_ref() {
            let fault = ruled_out(candidate).map_or_else(|| trials.fault(candidate.variant), |why| Ok(Some(why)))?;
            let Some(reason) = fault else {
                chosen = Some(candidate.variant);
                break;
            };
            rejected.push(Rejection { name: name(candidate.variant), reason, degrades: candidate.unsuited.is_none() });
        }
        let rivals = Vec::from_iter(rest.filter(|it| ruled_out(it).is_none()).map(|it| it.variant));
        if let (Some(first), Some(verdicts)) = (chosen, &mut verdicts) {
            let (winner, losers) = Contest { trials, first, rivals }.settle(verdicts)?;
            let lost = |(variant, reason)| Rejection { name: name(variant), reason, degrades: false };
            rejected.extend(losers.into_iter().map(lost));
            chosen = Some(winner);
        }
        let kernel = Kernel { key: key.clone(), chosen: chosen.map(name), rejected, variant: chosen };
        let alternatives = candidates.iter().any(|candidate| candidate.variant != PORTABLE);
        kernels.push(((!alternatives, kernel.key.op != "linear", kernel.key.op != "experts"), kernel));
    }
    kernels.sort_by_key(|(rank, _)| *rank);
    let warning = |glob| format!("--disable-kernels {glob} matches none of this model's kernels on this device");
    let warnings = unmatched.iter().map(warning).collect();
    Ok(Selection { kernels: kernels.into_iter().map(|(_, kernel)| kernel).collect(), warnings })
}

/// An op of each shape among these, and how many have it.
fn shapes<'a>(ops: &[&'a Op]) -> Vec<(&'a Op, usize)> {
    let (mut shapes, mut places) = (Vec::new(), BTreeMap::new());
    for &op in ops {
        let place = *places.entry(shrink::shape(op)).or_insert(shapes.len());
        if place == shapes.len() {
            shapes.push((op, 0));
        }
        shapes[place].1 += 1;
    }
    shapes
}

/// The self-tests of one kernel's candidates.
struct Trials<'a> {
    device: &'a dyn Device,
    layout: &'a Layout,
    /// The draft head's ops.
    head: &'a [Op],
    shapes: Vec<(&'a Op, usize)>,
    /// Made when they are first needed.
    probes: Option<Vec<(Probe, usize)>>,
}

impl Trials<'_> {
    fn choices(&self, variant: &'static str) -> Choices {
        Choices([(self.shapes[0].0.key(), variant)].into())
    }

    /// Why a variant does not pass, if it does not.
    fn fault(&mut self, variant: &'static str) -> Result<Option<String>> {
        let (device, layout, choices) = (self.device, self.layout, self.choices(variant));
        let probes = match &mut self.probes {
            Some(probes) => probes,
            none => none.insert(prepare(&self.shapes, self.head, layout)?),
        };
        let check = |(probe, experts): &(Probe, usize)| {
            // Fewer slots than a step needs, so that it hits, misses and evicts.
            let cache_slots = layout.experts.cache_slots.min(experts.div_ceil(2));
            probe.check(device, &choices, ExpertSettings { cache_slots, ..layout.experts }, layout.cpu_threads).err()
        };
        Ok(probes.iter().find_map(check).map(|fault| fault.to_string()))
    }
}

/// A probe for each op, with the number of experts in it.
fn prepare(ops: &[(&Op, usize)], head: &[Op], layout: &Layout) -> Result<Vec<(Probe, usize)>> {
    let probe = |(op, _): &(&Op, usize)| {
        let program = Arc::new(alone(shrink::shrink(op)?));
        let probe = Probe::new(program.clone(), EFFORT).map_err(|error| match error {
            Error::Unavailable { reason, .. } if head.iter().any(|own| std::ptr::eq(own, *op)) => Error::unavailable(
                format!("the draft head cannot be used: {}", reason.replacen("the model's", "its", 1)),
                "download or convert it again, or serve without it with --speculation lookup",
            ),
            other => other,
        })?;
        Ok((probe.deterministic(layout.deterministic), program.expert_count()))
    };
    ops.par_iter().map(probe).collect()
}
