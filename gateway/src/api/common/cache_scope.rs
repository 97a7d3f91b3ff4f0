//! Prefix cache isolation. A hit shows in `cached_tokens` and in the TTFT, so it must not come from another caller.

use sha2::{Digest, Sha256};
use spillway_proto::PrefixRetention;

use super::fields::Fields;
use crate::config::Config;
use crate::error::Result;

/// What a request says of the prefix cache.
#[derive(Debug, Default)]
pub struct CacheSalt {
    salt: Vec<u8>,
    /// No other request has it.
    is_unique: bool,
}

impl CacheSalt {
    /// llama.cpp's `cache_prompt: false` is a salt that no other request has.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let salt = fields.string("cache_salt")?.unwrap_or_default();
        Ok(match fields.boolean("cache_prompt")? {
            Some(false) => Self { salt: fastrand::u128(..).to_le_bytes().into(), is_unique: true },
            _ => Self { salt: salt.into_bytes(), is_unique: false },
        })
    }

    /// What is worth caching of a request with this many choices.
    pub fn retention(&self, choices: u32) -> PrefixRetention {
        match (self.is_unique, choices) {
            (false, _) => PrefixRetention::Keep,
            (true, ..=1) => PrefixRetention::None,
            (true, _) => PrefixRetention::ForChoices,
        }
    }

    /// The `cache_scope` of a request from this tenant.
    pub fn scope(&self, config: &Config, tenant: &str) -> Vec<u8> {
        let tenant = if config.share_prefix_cache { "" } else { tenant };
        Sha256::new_with_prefix(Sha256::digest(tenant)).chain_update(&self.salt).finalize().to_vec()
    }
}
