//! Names for prefixes, by which the scheduler routes. A worker compares the tokens themselves, so a collision costs
//! time and never gives a wrong answer.

/// The hash of a prefix with one more page. That of the empty prefix is 0.
pub fn extend_prefix(prefix: u64, page: &[u32]) -> u64 {
    page.iter().fold(prefix, |hash, &token| {
        let mixed = (hash ^ (u64::from(token) + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    })
}

/// The hash of the first page of `tokens`, of the first two, and so on for every whole page.
pub fn prefix_hashes(tokens: &[u32], page_tokens: usize) -> impl Iterator<Item = u64> {
    tokens.chunks_exact(page_tokens.max(1)).scan(0, |hash, page| {
        *hash = extend_prefix(*hash, page);
        Some(*hash)
    })
}
