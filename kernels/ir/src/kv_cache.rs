//! What an op keeps in the paged KV cache.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheKind {
    /// The keys and then the values of all KV heads.
    KeyValue,
    /// The key of a sparse attention's indexer.
    IndexKey,
    /// MLA's latent, and then its rotary key.
    Latent,
}

/// The element type of a cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheDtype {
    /// Any 16-bit type that the back end likes.
    Half,
    /// E4M3 with no scale, [rounded](crate::to_e4m3) to the nearest.
    Fp8,
    F32,
}

impl CacheDtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Half => 2,
            Self::F32 => 4,
        }
    }
}

/// One of an op's [caches](crate::Operator::caches).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheSpec {
    pub kind: CacheKind,
    pub dtype: CacheDtype,
    /// Values in an entry.
    pub width: usize,
    /// Divides [`PAGE_TOKENS`](crate::PAGE_TOKENS).
    pub tokens_per_entry: usize,
    /// A token reads only this many, itself included. It decides the [cache group](crate::Program::windows).
    pub window: Option<usize>,
}

impl CacheSpec {
    pub fn entry_bytes(&self) -> usize {
        self.dtype.bytes() * self.width
    }

    /// Values in a page.
    pub fn page_len(&self) -> usize {
        crate::PAGE_TOKENS / self.tokens_per_entry * self.width
    }
}
