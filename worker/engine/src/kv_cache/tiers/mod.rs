//! KV cache offloading: the tiers below the device, where evicted pages and snapshots go. RAM comes first, and all that
//! enters it is also written to the disk, if a folder is named.
//!
//! Both are LRU maps from a key to a block's opaque bytes. The key is a cryptographic hash of the model's identity, the
//! cache scope and every token up to the block's end, so equal keys mean equal blocks. The device evicts a prefix from
//! its end, so the tiers lose it from its end too.

mod disk;
mod files;
mod identity;
mod sized_lru;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use metrics::{counter, gauge};
use spillway_ir::{Backend, CacheBlock, CachePool, Error, Result};
use spillway_telemetry::metric;

use self::disk::Disk;
pub use self::disk::WRITE_BUFFER_BYTES;
pub use self::identity::identity;
use self::sized_lru::SizedLru;
use super::offload::{Evicted, Prefix};
use crate::PrefixCacheDir;
use crate::status::Status;

/// How long a stop may spend on writing the cached prefixes.
pub const SAVE_TIMEOUT: Duration = Duration::from_secs(20);
/// A request computes its prefix again if the disk takes longer than this over one block.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// How far the reads for a request run ahead of the steps that take their blocks.
const READ_AHEAD_BYTES: usize = 128 << 20;
const READ_AHEAD_BLOCKS: usize = 1024;
/// Blocks leave the device this much at a time.
const BATCH_BYTES: usize = 64 << 20;
/// A GPU computes a prompt again about as fast as it hands over a snapshot of this size for each token.
const GPU_SNAPSHOT_BYTES_PER_TOKEN: usize = 64 << 10;

type BlockKey = blake3::Hash;
type Bytes = Arc<Vec<u8>>;

/// A block on its way to the device.
pub struct Fetch {
    pub pool: CachePool,
    /// The index of its page, or for a state that of the page before it.
    pub page: usize,
    key: BlockKey,
    source: Source,
}

enum Source {
    /// The RAM tier evicts no entry that has a second owner.
    Memory(Arc<Bytes>),
    Disk,
    Reading(Receiver<Bytes>),
}

impl Fetch {
    /// Empty until it has [arrived](PrefixTiers::poll).
    pub fn bytes(&self) -> &[u8] {
        if let Source::Memory(bytes) = &self.source { bytes } else { &[] }
    }
}

/// A request's blocks that have yet to arrive, in order.
#[derive(Default)]
pub struct Fetches {
    waiting: VecDeque<Fetch>,
    /// Since when the first has been awaited.
    since: Option<Instant>,
    /// One could not be read, so none after it will come.
    pub has_failed: bool,
}

impl Fetches {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

fn unusable(dir: &PrefixCacheDir, error: &std::io::Error) -> Error {
    let reason = format!("cannot keep prefixes in {}: {error}", dir.path.display());
    Error::unavailable(reason, "point --prefix-cache-dir at a folder that this user can write")
}

pub struct PrefixTiers {
    identity: blake3::Hash,
    /// The size of a block in each pool that the model has.
    pools: Vec<(CachePool, usize)>,
    ram: SizedLru<Arc<Bytes>>,
    ram_limit: u64,
    disk: Option<Disk>,
    /// Evictions in order, each with whether the back end is copying it out or it only counts as a use.
    leaving: VecDeque<(BlockKey, bool)>,
    /// Those that are being copied, unless they were forgotten since.
    copying: HashSet<BlockKey>,
}

impl PrefixTiers {
    pub fn new(
        identity: blake3::Hash,
        pools: Vec<(CachePool, usize)>,
        ram_limit: u64,
        dir: Option<&PrefixCacheDir>,
        status: &Status,
    ) -> Result<Self> {
        let open = |dir: &PrefixCacheDir| {
            Disk::open(&dir.path, dir.limit, ram_limit.max(WRITE_BUFFER_BYTES), status.clone())
                .map_err(|error| unusable(dir, &error))
        };
        let (disk, ram) = (dir.map(open).transpose()?, SizedLru::default());
        Ok(Self { identity, pools, ram, ram_limit, disk, leaving: VecDeque::new(), copying: HashSet::new() })
    }

    /// Lets a start fail before it has loaded the model.
    pub fn check_folder(dir: &PrefixCacheDir) -> Result<()> {
        files::Folder::open(&dir.path).map(drop).map_err(|error| unusable(dir, &error))
    }

    pub fn is_persistent(&self) -> bool {
        self.disk.is_some()
    }

    /// Discards the copies that an earlier engine left under way, which may be of a back end that is gone.
    pub fn reset(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.leaving.clear();
        self.copying.clear();
        backend.take_saved(true).map(drop)
    }

    fn key(&self, prefix: Prefix, pool: CachePool) -> BlockKey {
        let pool = match pool {
            CachePool::Pages(window) => window.unwrap_or(0) as u64,
            CachePool::States => u64::MAX,
        };
        blake3::keyed_hash(self.identity.as_bytes(), &[prefix.digest.as_bytes(), &pool.to_le_bytes()[..]].concat())
    }

    fn block_bytes(&self, pool: CachePool) -> usize {
        self.pools.iter().find(|(known, _)| *known == pool).map_or(0, |&(_, bytes)| bytes)
    }

    /// The fewest tokens that a snapshot must follow for its copy to pay.
    pub fn min_snapshot_tokens(&self, on_gpu: bool) -> usize {
        if on_gpu { self.block_bytes(CachePool::States) / GPU_SNAPSHOT_BYTES_PER_TOKEN } else { 0 }
    }

    pub fn has(&self, prefix: Prefix, pool: CachePool) -> bool {
        let key = self.key(prefix, pool);
        self.ram.get(&key).is_some() || self.copying.contains(&key) || self.is_on_disk(&key)
    }

    fn is_on_disk(&self, key: &BlockKey) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.has(key))
    }

    /// Has the back end copy out those of the blocks that the tiers lack, and takes in the copies that have ended.
    pub fn save(&mut self, backend: &mut dyn Backend, evicted: Vec<Evicted>) -> Result<()> {
        let mut evicted = evicted.into_iter();
        self.collect(backend, false)?;
        while evicted.len() > 0 {
            self.save_batch(backend, &mut evicted)?;
            self.collect(backend, false)?;
        }
        Ok(())
    }

    /// The same, but each batch is on the disk before the next is taken, so that none is dropped for want of room.
    pub fn save_all(&mut self, backend: &mut dyn Backend, evicted: Vec<Evicted>) -> Result<()> {
        let (mut evicted, deadline) = (evicted.into_iter(), Instant::now() + SAVE_TIMEOUT);
        loop {
            self.collect(backend, true)?;
            if self.disk.as_ref().is_some_and(|disk| !disk.flush(deadline)) {
                tracing::warn!("the disk did not take all cached prefixes within {SAVE_TIMEOUT:?}");
                return Ok(());
            }
            if evicted.len() == 0 {
                return Ok(());
            }
            self.save_batch(backend, &mut evicted)?;
        }
    }

    fn save_batch(&mut self, backend: &mut dyn Backend, evicted: &mut impl Iterator<Item = Evicted>) -> Result<()> {
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(Evicted { prefix, block }) = evicted.next()
        {
            if self.note_eviction(prefix, block) {
                bytes += self.block_bytes(block.pool);
                blocks.push(block);
            }
        }
        if blocks.is_empty() { Ok(()) } else { backend.save_blocks(&blocks) }
    }

    /// Returns whether the block is to be copied.
    fn note_eviction(&mut self, prefix: Prefix, CacheBlock { pool, .. }: CacheBlock) -> bool {
        // A snapshot or a window may have left long before its page, and is of use for as long as that.
        if pool == CachePool::Pages(None) {
            let others = self.pools.iter().filter(|&&(other, _)| other != pool);
            self.leaving.extend(Vec::from_iter(others.map(|&(other, _)| (self.key(prefix, other), false))));
        }
        let (key, bytes) = (self.key(prefix, pool), self.block_bytes(pool));
        let has_taker = bytes as u64 <= self.ram_limit || self.disk.is_some() && !self.is_on_disk(&key);
        let is_copied = has_taker && self.ram.get(&key).is_none() && self.copying.insert(key);
        self.leaving.push_back((key, is_copied));
        is_copied
    }

    /// Takes in the blocks that the back end has copied out.
    fn collect(&mut self, backend: &mut dyn Backend, wait: bool) -> Result<()> {
        if self.leaving.is_empty() {
            return Ok(());
        }
        let mut copies = backend.take_saved(wait)?.into_iter();
        while let Some((key, is_copied)) = self.leaving.pop_front_if(|(_, is_copied)| !*is_copied || copies.len() > 0) {
            let copy = if is_copied { copies.next() } else { None };
            match copy.filter(|_| self.copying.remove(&key)) {
                Some(block) => self.insert(key, Arc::new(block)),
                None => {
                    self.ram.touch(&key);
                    self.disk.iter().for_each(|disk| disk.keep(key, self.ram.get(&key).map(|block| &**block)));
                }
            }
        }
        gauge!(metric::PREFIX_TIER_BYTES, "tier" => "ram").set(self.ram.bytes() as f64);
        Ok(())
    }

    fn insert(&mut self, key: BlockKey, block: Bytes) {
        self.disk.iter().for_each(|disk| disk.keep(key, Some(&block)));
        // An empty block still costs its entry.
        let bytes = block.len().max(size_of::<BlockKey>()) as u64;
        if bytes > self.ram_limit {
            return;
        }
        self.ram.insert(key, Arc::new(block), bytes);
        while self.ram.bytes() > self.ram_limit
            && let Some(evicted) = self.ram.evict(|entry| Arc::strong_count(entry) == 1)
        {
            // A large RAM tier is the disk's write buffer too, so that the two do not add up.
            if let Some(disk) = self.disk.as_ref().filter(|_| self.ram_limit >= WRITE_BUFFER_BYTES) {
                disk.abandon(&evicted);
            }
        }
    }

    /// Holds on to those of the blocks that are in memory. The others are read as [`Self::poll`] gets to them.
    pub fn fetch(&mut self, backend: &mut dyn Backend, blocks: &[(Prefix, CachePool)]) -> Result<Fetches> {
        let keys = Vec::from_iter(blocks.iter().map(|&(prefix, pool)| self.key(prefix, pool)));
        if keys.iter().any(|key| self.copying.contains(key)) {
            self.collect(backend, true)?;
        }
        let fetch = |(&(prefix, pool), key): (&(Prefix, CachePool), BlockKey)| {
            let unwritten = || self.disk.as_ref()?.unwritten(&key).map(Arc::new);
            let source = self.ram.get(&key).cloned().or_else(unwritten).map_or(Source::Disk, Source::Memory);
            if let Source::Memory(block) = &source {
                counter!(metric::PREFIX_RESTORED_BYTES, "tier" => "ram").increment(block.len() as u64);
            }
            Fetch { pool, page: prefix.pages - 1, key, source }
        };
        Ok(Fetches { waiting: blocks.iter().zip(keys).map(fetch).collect(), ..Fetches::default() })
    }

    /// The leading blocks that have arrived, after waiting up to `timeout` for the first. Only if it `may_read` does it
    /// ask the disk for more.
    pub fn poll(&self, fetches: &mut Fetches, may_read: bool, mut timeout: Duration) -> Vec<Fetch> {
        let mut arrived = Vec::new();
        if may_read {
            self.read_ahead(fetches);
        }
        while let Some(fetch) = fetches.waiting.front_mut() {
            match (&fetch.source, &self.disk) {
                (Source::Memory(_), _) => arrived.extend(fetches.waiting.pop_front()),
                (Source::Disk, Some(_)) => break,
                (Source::Reading(reading), Some(disk)) => match reading.recv_timeout(std::mem::take(&mut timeout)) {
                    Ok(block) => {
                        counter!(metric::PREFIX_RESTORED_BYTES, "tier" => "disk").increment(block.len() as u64);
                        (fetch.source, fetches.since) = (Source::Memory(Arc::new(block)), None);
                    }
                    Err(RecvTimeoutError::Disconnected) => fetches.has_failed = true,
                    Err(_) if fetches.since.get_or_insert_with(Instant::now).elapsed() < READ_TIMEOUT => break,
                    Err(_) => {
                        disk.time_out(&fetch.key);
                        fetches.has_failed = true;
                    }
                },
                (_, None) => fetches.has_failed = true,
            }
            if fetches.has_failed {
                break;
            }
        }
        arrived
    }

    fn read_ahead(&self, fetches: &mut Fetches) {
        let (Some(disk), mut ahead) = (&self.disk, 0) else { return };
        for fetch in fetches.waiting.iter_mut().take(READ_AHEAD_BLOCKS) {
            let bytes = self.block_bytes(fetch.pool);
            if matches!(fetch.source, Source::Disk) {
                fetch.source = match disk.has(&fetch.key) {
                    true => Source::Reading(disk.read(fetch.key, bytes)),
                    false => Source::Reading(std::sync::mpsc::channel().1),
                };
            }
            ahead += if matches!(fetch.source, Source::Reading(_)) { bytes } else { 0 };
            if ahead >= READ_AHEAD_BYTES {
                break;
            }
        }
    }

    /// Drops all that is kept for the end of this prefix.
    pub fn forget(&mut self, prefix: Prefix) {
        for key in Vec::from_iter(self.pools.iter().map(|&(pool, _)| self.key(prefix, pool))) {
            self.ram.remove(&key);
            self.copying.remove(&key);
            self.disk.iter().for_each(|disk| disk.forget(key));
        }
    }
}
