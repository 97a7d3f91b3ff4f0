//! Chat formats: a conversation becomes a prompt, and generated tokens become reasoning, text and tool calls.

mod caps;
mod constraint;
mod control_tokens;
mod conversation;
mod effort;
mod formats;
mod framing;
mod grammar;
mod history;
mod images;
mod markers;
mod model;
mod notices;
mod parser;
mod prompt;
mod repair;
mod results;
mod reuse;
mod schema;
mod settings;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod tools;

pub use conversation::{Conversation, Output, Tool, ToolChoice, is_name};
pub use formats::CallFormat;
pub use grammar::regular;
pub use images::{Attachment, ImageSource, MAX_IMAGE_BYTES, MAX_IMAGES, mark};
pub use model::{Model, check_metadata, check_template};
pub use notices::Notices;
pub use parser::{Delta, Parser};
pub use settings::{Parsers, Parsing, ReasoningFormat};
