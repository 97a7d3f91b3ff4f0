//! Speculative decoding, with drafts from an MTP (multi-token prediction) head or from prompt lookup.
//!
//! A request's drafts follow its last token as further rows of one step, and each is accepted if it is the token that
//! is sampled there. So the output is what it would have been without them. `engine/drafting.rs` makes the drafts, and
//! `engine/request/drafts.rs` verifies them and rolls back.

mod draft_length;
mod prompt_lookup;

use spillway_ir::SHORT_ROWS;

pub use draft_length::{DraftLength, DraftSource, StepShape};
pub use prompt_lookup::PromptLookup;

pub const MAX_DRAFTS: usize = SHORT_ROWS - 1;

/// Which drafts an engine makes.
#[derive(Debug, Clone, Copy, Default)]
pub struct DraftConfig {
    pub lookup: bool,
    /// The program must have one.
    pub head: bool,
    /// Drafts this deep wherever it can, whether or not that pays.
    pub depth: Option<usize>,
}
