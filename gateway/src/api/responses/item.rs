//! An item of a response's output, and the events that tell of it.

use serde_json::{Value, json};

use super::REASONING_PREFIX;
use super::tools::{Callable, Kind};
use crate::api::common::reply::Token;
use crate::chat::Tool;

pub enum Body {
    Reasoning { encrypted: bool },
    Message,
    Call { call_id: String, tool: Callable },
}

pub struct Item {
    pub id: String,
    pub body: Body,
    /// For a call, its arguments.
    pub text: String,
    /// Those of its text, if log-probabilities are wanted. They become `logprobs` when the item ends.
    pub tokens: Vec<Token>,
    pub logprobs: Value,
}

impl Item {
    /// `suffix` makes its id unique.
    pub fn new(body: Body, suffix: String) -> Self {
        let prefix = match &body {
            Body::Reasoning { .. } => "rs",
            Body::Message => "msg",
            Body::Call { tool, .. } => match tool.kind {
                Kind::Function => "fc",
                Kind::Custom => "ctc",
                Kind::Search => "tsc",
            },
        };
        Self { id: format!("{prefix}_{suffix}"), body, text: String::new(), tokens: Vec::new(), logprobs: json!([]) }
    }

    /// `status` is `in_progress` only before anything is in it.
    pub fn json(&self, status: &str) -> Value {
        let content: Value = self.part().filter(|_| status != "in_progress").into_iter().collect();
        let mut item = match &self.body {
            Body::Reasoning { encrypted } => {
                let sealed = (*encrypted && !self.text.is_empty()).then(|| format!("{REASONING_PREFIX}{}", self.text));
                json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": sealed})
            }
            Body::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Body::Call { call_id, tool: Callable { kind, namespace, name } } => {
                let mut call = match kind {
                    Kind::Function => json!({"type": "function_call", "name": name, "arguments": self.text}),
                    Kind::Custom => json!({"type": "custom_tool_call", "name": name, "input": self.custom_input()}),
                    Kind::Search => {
                        let arguments = self.text.parse().unwrap_or(json!({}));
                        json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
                    }
                };
                call["call_id"] = call_id.as_str().into();
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        };
        (item["id"], item["status"]) = (self.id.as_str().into(), status.into());
        item
    }

    /// The events that follow `response.output_item.added`.
    pub fn opening(&self) -> Option<Value> {
        Some(json!({"type": "response.content_part.added", "content_index": 0, "part": self.part()?}))
    }

    /// The event for more of its text, if that is streamed.
    pub fn delta(&self, delta: &str, logprobs: Value) -> Option<Value> {
        Some(match &self.body {
            Body::Reasoning { .. } => {
                json!({"type": "response.reasoning_text.delta", "content_index": 0, "delta": delta})
            }
            Body::Message => {
                json!({"type": "response.output_text.delta", "content_index": 0, "delta": delta, "logprobs": logprobs})
            }
            Body::Call { tool, .. } if tool.kind == Kind::Function => {
                json!({"type": "response.function_call_arguments.delta", "delta": delta})
            }
            Body::Call { .. } => return None,
        })
    }

    /// The events that come before `response.output_item.done`.
    pub fn closing(&self) -> Vec<Value> {
        let text = &self.text;
        let part = || json!({"type": "response.content_part.done", "content_index": 0, "part": self.part()});
        match &self.body {
            Body::Reasoning { .. } => {
                vec![json!({"type": "response.reasoning_text.done", "content_index": 0, "text": text}), part()]
            }
            Body::Message => {
                let logprobs = &self.logprobs;
                vec![
                    json!({"type": "response.output_text.done", "content_index": 0, "text": text, "logprobs": logprobs}),
                    part(),
                ]
            }
            Body::Call { tool, .. } => match tool.kind {
                Kind::Function => {
                    vec![json!({"type": "response.function_call_arguments.done", "name": tool.name, "arguments": text})]
                }
                Kind::Custom => {
                    let input = self.custom_input();
                    vec![
                        json!({"type": "response.custom_tool_call_input.delta", "delta": input}),
                        json!({"type": "response.custom_tool_call_input.done", "input": input}),
                    ]
                }
                Kind::Search => Vec::new(),
            },
        }
    }

    fn part(&self) -> Option<Value> {
        match self.body {
            Body::Reasoning { .. } => Some(json!({"type": "reasoning_text", "text": self.text})),
            Body::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}))
            }
            Body::Call { .. } => None,
        }
    }

    /// Arguments that are not as the tool was offered go to it as they are, so that it can complain to the model.
    fn custom_input(&self) -> String {
        let arguments: Value = self.text.parse().unwrap_or_default();
        arguments[Tool::INPUT].as_str().unwrap_or(&self.text).into()
    }
}
