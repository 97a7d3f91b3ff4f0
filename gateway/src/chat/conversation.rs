//! What a client asks of a chat model, whichever API it spoke.

use serde_json::{Map, Value};

use super::{Attachment, Notices};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    /// Objects in OpenAI's shape: `role` (system, developer, user, assistant or tool), `content` (a string or null),
    /// and where they apply `name`, `reasoning_content`, `tool_call_id` and `tool_calls`. A call is
    /// `{id, type, function: {name, arguments}}`, with its arguments as JSON text or as an object.
    pub messages: Vec<Value>,
    /// Each has a [mark](super::mark) in some message's text.
    pub images: Vec<Attachment>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Absent allows several calls in a reply.
    pub parallel_tool_calls: Option<bool>,
    pub output: Output,
    /// `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. The template gets the nearest that it knows.
    pub reasoning_effort: Option<String>,
    /// Absent leaves it to the template.
    pub thinking: Option<bool>,
    /// The most tokens of reasoning, after which the block is closed for the model.
    pub thinking_budget: Option<u32>,
    /// Further variables for the template, such as `add_generation_prompt`. They override all but the messages.
    pub variables: Map<String, Value>,
    /// The reply carries on from the last message, which is the assistant's.
    pub continue_final_message: bool,
    pub names: ParameterNames,
    /// What has been left out of it so far.
    pub notices: Notices,
    /// It shares remembered token ids only with conversations of the same scope.
    pub cache_scope: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Value>,
    /// Calls are made to fit the schema.
    pub strict: bool,
    /// Its one argument is [`Self::INPUT`], which is made to match all of this regex.
    pub input_regex: Option<String>,
    /// A message describes it, so the template's list leaves it out and stays as it was before that message.
    pub found: bool,
}

impl Tool {
    /// The one argument of the function that stands for a custom tool, which takes free text.
    pub const INPUT: &str = "input";

    /// Whether a grammar holds its calls even where the model is free not to call it.
    pub fn is_constrained(&self) -> bool {
        self.strict || self.input_regex.is_some()
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What the text of the reply must be.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Output {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
}

/// What the client's API calls these parameters, for errors to name them. The defaults are those of chat completions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ParameterNames {
    pub messages: &'static str,
    pub output: &'static str,
    pub reasoning_effort: &'static str,
    pub thinking_budget: &'static str,
}

impl Default for ParameterNames {
    fn default() -> Self {
        Self {
            messages: "messages",
            output: "response_format",
            reasoning_effort: "reasoning_effort",
            thinking_budget: "thinking_budget",
        }
    }
}

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    /// It may open its reasoning.
    Fresh,
    Reasoning,
    /// Its reasoning is closed, or it has none.
    Reasoned,
    /// In the middle of its answer.
    Answer,
}

pub const MAX_NAME_BYTES: usize = 256;

/// Whether every format can write a tool's name and read it back.
pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_letter)
}

pub fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}
