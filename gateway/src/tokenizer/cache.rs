//! Remembers the token ids of a prompt's segments, so that a conversation's next turn tokenizes only what has changed.
//!
//! Eviction approximates LRU with two generations: a hit moves an entry to the young one, and when that is full the
//! old one is dropped. A hit shows in the TTFT, so keys include the request's cache scope.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

/// Some four million tokens.
const GENERATION_BYTES: usize = 16 << 20;
/// What an entry takes beside its ids, with the map's spare capacity.
const ENTRY_BYTES: usize = 144;

type Key = [u8; 32];

#[derive(Default)]
pub struct TokenCache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Key, Arc<[u32]>>,
    young_bytes: usize,
    old: HashMap<Key, Arc<[u32]>>,
}

impl TokenCache {
    /// The ids of `text`, from `encode` unless a request in the same `scope` has had them.
    pub fn get_or_encode<E>(
        &self,
        scope: &[u8],
        text: &str,
        encode: impl FnOnce() -> Result<Vec<u32>, E>,
    ) -> Result<Arc<[u32]>, E> {
        let key = Sha256::new_with_prefix(scope.len().to_le_bytes()).chain_update(scope).chain_update(text);
        let key = key.finalize().into();
        if let Some(ids) = self.lock().get(key) {
            return Ok(ids);
        }
        let ids = Arc::<[u32]>::from(encode()?);
        self.lock().insert(key, ids.clone());
        Ok(ids)
    }

    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Generations {
    fn get(&mut self, key: Key) -> Option<Arc<[u32]>> {
        if let Some(ids) = self.old.remove(&key) {
            self.insert(key, ids);
        }
        self.young.get(&key).cloned()
    }

    fn insert(&mut self, key: Key, ids: Arc<[u32]>) {
        let bytes = ENTRY_BYTES + size_of_val(&*ids);
        if bytes > GENERATION_BYTES {
            return;
        }
        if self.young_bytes + bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young.insert(key, ids);
        self.young_bytes += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hits(cache: &TokenCache, scope: &str, text: &str) -> bool {
        cache.get_or_encode(scope.as_bytes(), text, || Err(())).is_ok()
    }

    fn add(cache: &TokenCache, text: &str, tokens: usize) {
        cache.get_or_encode(b"a", text, || Ok::<_, ()>(vec![0; tokens])).unwrap();
    }

    #[test]
    fn only_the_same_text_in_the_same_scope_hits() {
        let cache = TokenCache::default();
        add(&cache, "bc", 1);
        assert!(hits(&cache, "a", "bc"));
        assert!(!hits(&cache, "b", "bc") && !hits(&cache, "ab", "c") && !hits(&cache, "a", "b"));
    }

    #[test]
    fn what_is_not_used_is_evicted() {
        let cache = TokenCache::default();
        add(&cache, "used", 1);
        add(&cache, "unused", 1);
        for filler in ["1", "2", "3"] {
            add(&cache, filler, GENERATION_BYTES / size_of::<u32>() / 2);
            assert!(hits(&cache, "a", "used"));
        }
        add(&cache, "too large", GENERATION_BYTES / size_of::<u32>());
        assert!(!hits(&cache, "a", "unused") && !hits(&cache, "a", "1") && !hits(&cache, "a", "too large"));
    }
}
