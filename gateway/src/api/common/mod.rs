//! What the protocols share: reading a body, the internal request, and the stream of chunks that answers it.

pub mod cache_scope;
pub mod content;
pub mod count_tokens;
pub mod error;
pub mod events;
pub mod fields;
pub mod handler;
pub mod logprobs;
pub mod media;
pub mod messages;
pub mod misspelt;
pub mod on_demand;
pub mod parameters;
pub mod quota;
pub mod reply;
pub mod request;
pub mod unsupported;
