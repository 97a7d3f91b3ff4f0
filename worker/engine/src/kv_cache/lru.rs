//! An LRU queue of ids, with two priorities.

use std::collections::BTreeMap;

/// An id's place in the queue. The default is no id's.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LruKey {
    is_protected: bool,
    last_use: u64,
}

#[derive(Default)]
pub struct Lru {
    ids: BTreeMap<LruKey, u32>,
    uses: u64,
}

impl Lru {
    /// A protected id is evicted only after all that are not.
    pub fn push(&mut self, id: u32, is_protected: bool) -> LruKey {
        self.uses += 1;
        let key = LruKey { is_protected, last_use: self.uses };
        self.ids.insert(key, id);
        key
    }

    pub fn remove(&mut self, key: LruKey) {
        self.ids.remove(&key);
    }

    /// In order of eviction.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.ids.values().copied()
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }
}
