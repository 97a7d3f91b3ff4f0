//! A request's block table, and what the prefix cache is to keep of it.

use std::ops::Range;

use spillway_ir::PAGE_TOKENS;
use spillway_proto::{ExtraKeys, PrefixRetention, Request};

/// How many of a request's last reuse points are kept, beside its first.
const LAST_POINTS: usize = 3;

pub struct BlockTable {
    /// A page for each [`PAGE_TOKENS`] tokens. The first `shared` are a path in the radix tree.
    pub pages: Vec<u32>,
    pub shared: usize,
    pub keys: ExtraKeys,
    pub retention: PrefixRetention,
    /// Ends of pages, rising, where later requests are likely to resume. Snapshots and sliding windows are kept there.
    pub(super) reuse_points: Vec<usize>,
    /// For each sliding-window group, the indices into `pages` for which the request holds that group's pages too.
    pub(super) windows: Vec<Range<usize>>,
    /// Most of its prompt was cached.
    pub(super) reused: bool,
}

impl BlockTable {
    pub fn new(request: &Request, reuses_prefixes: bool) -> Self {
        let mut this = Self {
            pages: Vec::new(),
            shared: 0,
            keys: ExtraKeys::of(request, PAGE_TOKENS),
            retention: if reuses_prefixes { request.prefix_retention() } else { PrefixRetention::None },
            reuse_points: Vec::new(),
            windows: Vec::new(),
            reused: false,
        };
        let (points, length) = (&request.reuse_points, request.prompt.len());
        let chosen = points.first().into_iter().chain(points.iter().rev().take(LAST_POINTS));
        // The same prompt again must run its last token, so it resumes before that.
        let ends = [length.saturating_sub(1), length];
        for position in chosen.map(|&point| length.min(point as usize)).chain(ends) {
            this.add_reuse_point(position);
        }
        this
    }

    pub fn add_reuse_point(&mut self, position: usize) {
        let position = position - position % PAGE_TOKENS;
        if let (Err(index), 1..) = (self.reuse_points.binary_search(&position), position) {
            self.reuse_points.insert(index, position);
        }
    }

    /// It found this many of its tokens cached.
    pub fn note_reuse(&mut self, cached: usize, tokens: usize) {
        self.reused = 2 * cached > tokens && self.is_retained();
    }

    /// Whether requests other than its own choices can find what it leaves.
    pub(super) fn is_retained(&self) -> bool {
        self.retention == PrefixRetention::Keep
    }
}
