//! Opens the tiers of the prefix cache for a model that is loaded.

use spillway_ir::{Backend, Result};

use super::Setup;
use crate::Config;
use crate::kv_cache::{PrefixTiers, identity};
use crate::status::Status;

/// `None` if evicted prefixes have nowhere to go.
pub fn open(config: &Config, setup: &Setup, backend: &mut dyn Backend, status: &Status) -> Result<Option<PrefixTiers>> {
    let Setup { device, program, choices, limits, files, prefix_cache_ram, .. } = setup;
    let dir = config.prefix_cache_dir.as_ref();
    if !limits.reuses_prefixes || *prefix_cache_ram == 0 && dir.is_none() {
        return Ok(None);
    }
    let pools: Vec<_> = limits.pools().map(|pool| Ok((pool, backend.block_bytes(pool)?))).collect::<Result<_>>()?;
    let (weights, deterministic) = (files.digest_with_head(status)?, limits.backend_config.deterministic);
    let preprocessor = String::from_iter(limits.vision.iter().map(|it| serde_json::json!(it.preprocessor).to_string()));
    let weights = blake3::keyed_hash(weights.as_bytes(), preprocessor.as_bytes());
    let identity = identity(weights, &**device, (program, choices), &pools, deterministic);
    PrefixTiers::new(identity, pools, *prefix_cache_ram, dir, status).map(Some)
}
