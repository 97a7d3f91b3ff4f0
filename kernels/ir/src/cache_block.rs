//! Pages and state slots as opaque blocks of bytes, which a back end can copy out and take back.

use crate::BackendConfig;

/// Blocks of one size and meaning.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CachePool {
    /// The pages of the cache group with this window.
    Pages(Option<usize>),
    States,
}

impl CachePool {
    pub fn blocks(self, config: &BackendConfig) -> usize {
        match self {
            Self::Pages(window) => config.group_pages(window),
            Self::States => config.state_slots,
        }
    }
}

/// One page or state slot, over all ops. Its bytes mean something only to a back end like the one that wrote them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheBlock {
    pub pool: CachePool,
    pub id: u32,
}
