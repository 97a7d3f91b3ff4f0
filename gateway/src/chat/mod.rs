//! Chat formats: a conversation becomes a prompt, and drawn tokens become reasoning, text and tool calls.

mod conversation;
mod dialect;
mod effort;
mod history;
mod lark;
mod literal;
mod marks;
mod notices;
mod parser;
mod prompt;
mod repair;
mod results;
mod reuse;
mod schema;
mod settings;
#[cfg(test)]
mod tests;
mod tools;

pub use conversation::{Conversation, Output, Tool, ToolChoice};
pub use dialect::Dialect;
pub use literal::Specials;
pub use marks::Marks;
pub use notices::Notices;
pub use parser::{Parser, Piece};
pub use settings::{CallFormat, Parsers, Parsing, ReasoningFormat};
