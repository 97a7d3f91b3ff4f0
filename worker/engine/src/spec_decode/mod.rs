//! Speculative decoding, with drafts from an MTP (multi-token prediction) head or from prompt lookup.
//!
//! A request's drafts follow its last token as further rows of one step, and each is accepted if it is the token that
//! is sampled there. So the output is what it would have been without them. `engine/drafting.rs` makes the drafts, and
//! `engine/request/drafts.rs` verifies them and rolls back.

mod acceptance;
mod draft_length;
mod draft_lm_head;
mod kalman;
mod prompt_lookup;
mod step_cost;

use spillway_ir::SHORT_ROWS;

pub use acceptance::{Acceptance, Confidence};
pub use draft_length::DraftLength;
pub use draft_lm_head::with_draft_lm_head;
pub use prompt_lookup::PromptLookup;
pub use step_cost::{HeadTime, Prices, StepShape};

pub const MAX_DRAFTS: usize = SHORT_ROWS - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftSource {
    Mtp,
    PromptLookup,
}

/// Which drafts an engine makes.
#[derive(Debug, Clone, Copy, Default)]
pub struct DraftConfig {
    pub lookup: bool,
    /// The program must have one.
    pub head: bool,
    /// Drafts this deep wherever it can, whether or not that pays.
    pub depth: Option<usize>,
}
