//! The flags of speculative decoding.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use spillway_worker::Speculation;

use super::values;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Drafts {
    /// Lookup, and a draft head if there is one
    Auto,
    Off,
    /// What followed the same tokens earlier in the prompt or output
    Lookup,
    /// The model's multi-token prediction head
    Head,
}

#[derive(Args)]
pub struct SpeculationFlags {
    /// Where drafts come from
    #[arg(long, default_value = "auto", value_name = "SOURCE")]
    speculation: Drafts,
    /// A draft head that is stored apart from the model
    #[arg(long, value_name = "DIR|FILE")]
    draft_model: Option<PathBuf>,
    /// Always draft this many tokens [default: as many as pay]
    #[arg(long, value_name = "N", value_parser = values::within(Speculation::DRAFT_TOKENS))]
    draft_tokens: Option<u32>,
}

impl From<SpeculationFlags> for Speculation {
    fn from(SpeculationFlags { speculation, draft_model, draft_tokens }: SpeculationFlags) -> Self {
        let uses = |source| (speculation != Drafts::Auto).then_some(speculation == source);
        let draft_tokens = draft_tokens.map(|count| count as usize);
        Self { lookup: uses(Drafts::Lookup), head: uses(Drafts::Head), draft_model, draft_tokens }
    }
}
