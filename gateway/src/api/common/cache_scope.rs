//! Prefix cache isolation. A hit shows in `cached_tokens` and in the TTFT, so it must not come from another caller.

use sha2::{Digest, Sha256};

use super::fields::Fields;
use crate::config::Config;
use crate::error::Result;

/// What a request says of the prefix cache.
#[derive(Debug, Default)]
pub struct CacheSalt(Vec<u8>);

impl CacheSalt {
    /// llama.cpp's `cache_prompt: false` is a salt that no other request has.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let salt = fields.string("cache_salt")?.unwrap_or_default();
        Ok(match fields.boolean("cache_prompt")? {
            Some(false) => Self(fastrand::u128(..).to_le_bytes().into()),
            _ => Self(salt.into_bytes()),
        })
    }

    /// The `cache_scope` of a request from this tenant.
    pub fn scope(&self, config: &Config, tenant: &str) -> Vec<u8> {
        let tenant = if config.share_prefix_cache { "" } else { tenant };
        Sha256::new_with_prefix(Sha256::digest(tenant)).chain_update(&self.0).finalize().to_vec()
    }
}
