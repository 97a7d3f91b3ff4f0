//! Chat formats: a conversation becomes a prompt, and drawn tokens become reasoning, text and tool calls.

mod conversation;
mod parser;
mod prompt;
mod settings;

pub use conversation::{Conversation, Output, ParameterNames, Tool, ToolChoice};
pub use parser::{Parser, Piece};
pub use prompt::Prompt;
pub use settings::{CallFormat, Parsers, Parsing, ReasoningFormat};
