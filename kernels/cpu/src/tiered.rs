//! The CPU device's experts, where they do not all fit in RAM.

use std::ops::Range;
use std::sync::Arc;

use spillway_ir::{BackendConfig, Moe, Op, Place, Placement, Program, Progress, Result, Use, UseKind};

use crate::blocks::Blocks;
use crate::expert_tier::{ExpertTier, Misses, TierLayer, TierLayout};
use crate::experts::ExpertTask;
use crate::ops::Kept;

/// A step with more rows than this uses most experts, and so says little of which to keep.
const MAX_ADMITTING_ROWS: usize = 32;

/// What a tiered layer's op keeps.
pub struct TieredLayer {
    tier: Arc<ExpertTier>,
    first: usize,
}

impl Blocks for TieredLayer {}

impl TieredLayer {
    /// `groups` have each expert's pairs, from a step of this many `rows`.
    pub fn run(
        &self,
        op: &Moe,
        groups: &[Range<usize>],
        rows: usize,
        run: impl FnMut(&[ExpertTask<'_>]),
    ) -> Result<()> {
        let all =
            (self.first..).zip(&op.experts).zip(groups).map(|((number, mlp), group)| (number, mlp, group.clone()));
        let mode = if rows <= MAX_ADMITTING_ROWS { Misses::Admit } else { Misses::Stream };
        self.tier.run(&Vec::from_iter(all.filter(|(.., group)| !group.is_empty())), mode, run).map(drop)
    }
}

/// Each tiered layer, with its op's index.
fn layers(program: &Program) -> (Vec<usize>, Vec<TierLayer<'_>>) {
    let mut count = 0;
    let layers = program.ops.iter().enumerate().filter_map(|(index, op)| match op {
        Op::Moe(moe) if moe.placement() == Some(Placement::Tiered) => {
            count += moe.experts.len();
            Some((index, (count - moe.experts.len(), &moe.experts[..])))
        }
        _ => None,
    });
    layers.unzip()
}

/// Adds the tier to the lines of a memory plan.
pub fn add_uses(lines: &mut Vec<Use>, program: &Program, config: &BackendConfig) {
    let layout = TierLayout::new(&layers(program).1, config.experts.ram_bytes);
    let uses = [
        (UseKind::Experts, Place::Host, layout.cached_bytes()),
        (UseKind::Experts, Place::Disk, layout.uncached_bytes()),
        (UseKind::ExpertStaging, Place::Host, layout.staging_bytes()),
    ];
    for (kind, place, bytes) in uses {
        match lines.iter_mut().find(|line| (line.kind, line.place) == (kind, place)) {
            Some(line) => line.bytes += bytes as u64,
            None => lines.push(Use { kind, place, bytes: bytes as u64 }),
        }
    }
}

/// Fills the tier, if the program has one, and gives it to its layers.
pub fn load(
    program: &Program,
    config: &BackendConfig,
    kept: &mut [Kept],
    progress: Progress<'_>,
) -> Result<Option<Arc<ExpertTier>>> {
    let (ops, layers) = layers(program);
    if layers.is_empty() {
        return Ok(None);
    }
    let tier = Arc::new(ExpertTier::new(TierLayout::new(&layers, config.experts.ram_bytes), &layers)?);
    let done = std::cell::Cell::new(0);
    tier.fill(&|bytes| {
        done.set(done.get() + bytes as u64);
        progress(done.get(), tier.layout.cached_bytes() as u64);
    })?;
    for (op, (first, _)) in ops.into_iter().zip(layers) {
        kept[op] = Box::new(TieredLayer { tier: tier.clone(), first });
    }
    Ok(Some(tier))
}
