//! The host memory that evicted prefixes get.

use spillway_ir::{Error, Place, Program, Result, Use, UseKind};

use super::host::HostMemory;
use super::{Plan, size};
use crate::MemoryConfig;
use crate::kv_cache::WRITE_BUFFER_BYTES;

/// Without a flag, the RAM tier gets this share of the memory that the plan leaves, up to a limit.
const DEFAULT_SHARES: u64 = 4;
const DEFAULT_LIMIT: u64 = 8 << 30;
/// Less than this would hold hardly a page.
const DEFAULT_MINIMUM: u64 = 4 << 20;

/// The stages of a pipeline have no tiers.
fn has_tiers(flags: &MemoryConfig, program: &Program) -> bool {
    !flags.no_prefix_cache && program.is_whole()
}

/// What the flags ask for, whatever else must give way.
fn required(flags: &MemoryConfig) -> u64 {
    with_write_buffer(flags, flags.prefix_cache_ram.unwrap_or(0))
}

/// A large RAM tier is the disk's write buffer too.
fn with_write_buffer(flags: &MemoryConfig, ram: u64) -> u64 {
    ram + if flags.writes_prefixes && ram < WRITE_BUFFER_BYTES { WRITE_BUFFER_BYTES } else { 0 }
}

/// The host memory that is left for the rest of the plan.
pub fn set_aside(flags: &MemoryConfig, program: &Program, host: HostMemory) -> Result<HostMemory> {
    let required = if has_tiers(flags, program) { required(flags) } else { 0 };
    if let Some(free) = host.free.filter(|&free| required > free) {
        let reason =
            format!("the prefix cache needs {} of host memory, but only {} is free", size(required), size(free));
        return Err(Error::unavailable(reason, "lower --prefix-cache-ram, or leave out --prefix-cache-dir"));
    }
    let [free, commit_left] = [host.free, host.commit_left].map(|bytes| Some(bytes?.saturating_sub(required)));
    Ok(HostMemory { free, commit_left, ..host })
}

/// Sizes the RAM tier. `host` is what the plan was made for.
pub fn add(plan: &mut Plan, flags: &MemoryConfig, program: &Program, host: HostMemory, is_unified: bool) {
    if !has_tiers(flags, program) {
        if flags.prefix_cache_ram.is_some_and(|bytes| bytes > 0) || flags.writes_prefixes {
            let why = if flags.no_prefix_cache { "with --no-prefix-cache" } else { "in a pipeline" };
            plan.warnings.push(format!("--prefix-cache-ram and --prefix-cache-dir have no effect {why}"));
        }
        return;
    }
    let [on_host, on_device] = [Place::Host, Place::Device].map(|place| plan.footprint.total(place));
    let left = [(host.free, is_unified), (host.commit_left, true)]
        .into_iter()
        .filter_map(|(free, with_device)| Some(free?.saturating_sub(on_host + u64::from(with_device) * on_device)));
    let default = DEFAULT_LIMIT.min(left.min().unwrap_or(0) / DEFAULT_SHARES);
    // A power of two, so that the plan does not follow every change in what is free.
    plan.prefix_cache_ram =
        flags.prefix_cache_ram.unwrap_or(if default < DEFAULT_MINIMUM { 0 } else { 1 << default.ilog2() });
    let bytes = with_write_buffer(flags, plan.prefix_cache_ram);
    plan.footprint.0.extend((bytes > 0).then_some(Use { kind: UseKind::PrefixCache, place: Place::Host, bytes }));
}
