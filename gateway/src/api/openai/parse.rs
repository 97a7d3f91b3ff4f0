//! From OpenAI's chat and completions bodies to the internal request.

use serde_json::Value;

use super::conversation;
use crate::api::common::fields::Fields;
use crate::api::common::parameters::{self, MAX_TOP_LOGPROBS, token_ids};
use crate::api::common::request::{Input, Request};
use crate::error::{ApiError, Result};

const MAX_CHOICES: i64 = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Completions,
}

/// How the client wants the reply written.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub api: Api,
    pub choices: u32,
    pub stream_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
}

pub fn chat(fields: &mut Fields) -> Result<(Request, Options)> {
    let input = Input::Chat(Box::new(conversation(fields)?));
    let logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
        (true, top) => Some(top),
        (false, 0) => None,
        (false, _) => return Err(ApiError::parameter("top_logprobs", "needs `logprobs` to be true")),
    };
    either(fields, Api::Chat, input, logprobs)
}

pub fn completion(fields: &mut Fields) -> Result<(Request, Options)> {
    fields.refuse(&[("add_special_tokens", &["true"]), ("raw", &["true", "false"]), ("messages", &["[]"])])?;
    let (input, logprobs) = (prompt(fields)?, fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?);
    either(fields, Api::Completions, input, logprobs)
}

fn either(fields: &mut Fields, api: Api, input: Input, logprobs: Option<u32>) -> Result<(Request, Options)> {
    let choices = fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    // To keep the best n of n is to keep them all.
    fields.refuse(&[("best_of", &["1", &choices.to_string()])])?;
    let echo = api == Api::Completions && fields.flag("echo")?;
    let request = parameters::request(fields, input, echo)?;
    let options = Options {
        api,
        choices,
        stream_usage: fields.object("stream_options")?.flag("include_usage")?,
        logprobs: logprobs.is_some(),
        token_ids: fields.flag("return_token_ids")?,
    };
    Ok((Request { choices, logprobs, ..request }, options))
}

fn prompt(fields: &mut Fields) -> Result<Input> {
    let prompt = match fields.take("prompt") {
        Some(Value::Array(mut batch)) if batch.first().is_some_and(|first| first.is_string() || first.is_array()) => {
            if batch.len() > 1 {
                return Err(fields.invalid("prompt", "must be a single prompt; send a request for each"));
            }
            batch.pop()
        }
        single => single,
    };
    let input = match prompt {
        Some(Value::String(text)) => Some(Input::Text(text)),
        other => other.as_ref().and_then(token_ids).map(Input::Tokens),
    };
    input.ok_or_else(|| fields.invalid("prompt", "must be a string or an array of token ids"))
}
