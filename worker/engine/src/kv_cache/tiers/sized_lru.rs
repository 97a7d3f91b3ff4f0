//! An LRU map whose entries have sizes.

use hashlink::LinkedHashMap;

use super::BlockKey;

pub struct SizedLru<V> {
    /// Least recently used first.
    entries: LinkedHashMap<BlockKey, (V, u64)>,
    bytes: u64,
}

impl<V> Default for SizedLru<V> {
    fn default() -> Self {
        Self { entries: LinkedHashMap::new(), bytes: 0 }
    }
}

impl<V> SizedLru<V> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Does not count as a use.
    pub fn get(&self, key: &BlockKey) -> Option<&V> {
        self.entries.get(key).map(|(value, _)| value)
    }

    /// Counts a use, and says whether there is such an entry.
    pub fn touch(&mut self, key: &BlockKey) -> bool {
        self.entries.to_back(key).is_some()
    }

    pub fn insert(&mut self, key: BlockKey, value: V, bytes: u64) {
        self.remove(&key);
        self.entries.insert(key, (value, bytes));
        self.bytes += bytes;
    }

    pub fn remove(&mut self, key: &BlockKey) {
        self.bytes -= self.entries.remove(key).map_or(0, |(_, bytes)| bytes);
    }

    /// In order of eviction.
    pub fn iter(&self) -> impl Iterator<Item = (BlockKey, &V)> {
        self.entries.iter().map(|(key, (value, _))| (*key, value))
    }

    /// Removes the least recently used of the entries that may go.
    pub fn evict(&mut self, may_go: impl Fn(&V) -> bool) -> Option<BlockKey> {
        let (key, _) = self.iter().find(|(_, value)| may_go(value))?;
        self.remove(&key);
        Some(key)
    }
}
