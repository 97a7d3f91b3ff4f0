//! Names all that a block's bytes depend on, beside the request's scope and tokens.

use std::hash::{Hash, Hasher};

use spillway_ir::{CachePool, Choices, Device, Program};

/// Feeds whatever is [`Hash`] to BLAKE3.
struct Feeder(blake3::Hasher);

impl Hasher for Feeder {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.finalize().as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

/// A kernel lays out its op's cache and state as it likes, so those kernels are part of it. With `deterministic`, all
/// are, since each decides some last bits.
pub fn identity(
    weights: blake3::Hash,
    device: &dyn Device,
    (program, choices): (&Program, &Choices),
    pools: &[(CachePool, usize)],
    deterministic: bool,
) -> blake3::Hash {
    let mut feeder = Feeder(blake3::Hasher::new());
    let build = (env!("CARGO_PKG_VERSION"), device.info().family, device.identity());
    (weights.as_bytes(), build, pools, deterministic, program.has_draft_head()).hash(&mut feeder);
    for op in program.ops.iter().filter(|op| deterministic || op.is_recurrent() || !op.caches().is_empty()) {
        let entries = Vec::from_iter(op.caches().iter().map(|cache| (cache.width, cache.entry_bytes())));
        (op.key(), choices.variant(op), op.needs_cpu(), entries).hash(&mut feeder);
    }
    feeder.0.finalize()
}
