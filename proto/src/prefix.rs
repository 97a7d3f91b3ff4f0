//! What identifies a prefix, and the hashes by which the scheduler routes. A worker compares the pages themselves, so a
//! collision costs time and never gives a wrong answer or another caller's page.

use std::collections::BTreeMap;

use crate::Request;

/// All but tokens that identifies a request's pages, by their index: its cache scope, and the digest of each image in
/// the page where that starts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ExtraKeys(BTreeMap<usize, Vec<u8>>);

impl ExtraKeys {
    /// Those of a request without images.
    pub fn of_scope(scope: &[u8]) -> Self {
        Self([(0, scope.into())].into())
    }

    pub fn of(request: &Request, page_tokens: usize) -> Self {
        let mut keys = Self::of_scope(&request.cache_scope);
        for image in &request.images {
            let page = image.tile_starts.first().map_or(0, |&start| start as usize) / page_tokens.max(1);
            keys.0.entry(page).or_default().extend(&image.digest);
        }
        keys
    }

    /// Whether they are equal for this many pages.
    pub fn agree(&self, other: &Self, pages: usize) -> bool {
        self.0.range(..pages).eq(other.0.range(..pages))
    }
}

/// One whole page of a prefix. Two prefixes are the same if all their pages are.
#[derive(Debug, Clone, Copy)]
pub struct PrefixPage<'a> {
    pub tokens: &'a [u32],
    /// All else that the page's identity holds, as vLLM's extra keys of a block do. Later pages inherit it.
    pub extra_keys: &'a [u8],
}

impl PrefixPage<'_> {
    /// The hash of the prefix that ends with this page. `parent` is that of the pages before it, or 0.
    pub fn hash(&self, parent: u64) -> u64 {
        // Bytes are moved above every token id, so that neither can be taken for the other.
        let extra_keys = self.extra_keys.iter().map(|&byte| u64::from(byte) | 1 << 33);
        extra_keys.chain(self.tokens.iter().map(|&token| u64::from(token) + 1)).fold(parent, |hash, word| {
            let mixed = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 29
        })
    }
}

/// The whole pages of `tokens`, for a request with these keys.
pub fn prefix_pages<'a>(
    keys: &'a ExtraKeys,
    tokens: &'a [u32],
    page_tokens: usize,
) -> impl Iterator<Item = PrefixPage<'a>> {
    let pages = tokens.chunks_exact(page_tokens.max(1)).enumerate();
    pages.map(move |(index, tokens)| PrefixPage { tokens, extra_keys: keys.0.get(&index).map_or(&[], Vec::as_slice) })
}

/// The hash of the first page of `tokens`, of the first two, and so on for every whole page.
pub fn prefix_hashes<'a>(keys: &'a ExtraKeys, tokens: &'a [u32], page_tokens: usize) -> impl Iterator<Item = u64> {
    prefix_pages(keys, tokens, page_tokens).scan(0, |hash, page| {
        *hash = page.hash(*hash);
        Some(*hash)
    })
}
