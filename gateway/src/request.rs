//! The one request that every API is translated to, and its way to token ids.

use std::sync::Arc;

use serde_json::{Map, Value};
use spillway_proto::Sampling;

use crate::cluster::Served;
use crate::error::{ApiError, Result};
use crate::model::Model;
use crate::text::Detokenizer;

/// No real text averages more bytes a token, so a longer prompt is refused without the work of tokenizing it.
const MAX_BYTES_PER_TOKEN: usize = 128;

/// Dividing logits by less than this could overflow, and the draw is greedy in all but name.
const MIN_TEMPERATURE: f32 = 1e-5;

#[derive(Debug, PartialEq)]
pub enum Input {
    /// Messages as a chat template takes them, and further variables for it.
    Chat {
        messages: Vec<Value>,
        variables: Map<String, Value>,
    },
    Text(String),
    Tokens(Vec<u32>),
}

/// What is absent follows the model's defaults.
#[derive(Debug)]
pub struct Request {
    pub model: Option<String>,
    pub input: Input,
    pub temperature: Option<f32>,
    /// 0 keeps every token.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub seed: Option<u64>,
    pub max_tokens: Option<u32>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Report log-probabilities, with this many alternatives for each token.
    pub logprobs: Option<u32>,
    /// Begin the reply with the prompt.
    pub echo: bool,
}

/// A request that fits the model, ready for the scheduler.
pub struct Job {
    pub model: Arc<Model>,
    pub work: spillway_proto::Request,
    pub stop: Vec<String>,
    pub echo: Option<Echo>,
    /// In the state that the first drawn token finds it in.
    pub detokenizer: Detokenizer,
}

pub struct Echo {
    pub text: String,
    /// Characters before each token of the prompt.
    pub offsets: Vec<usize>,
}

impl Request {
    /// Takes time in proportion to the prompt's length.
    pub fn prepare(self, served: Served, default_max_tokens: Option<u32>) -> Result<Job> {
        let model = &served.model;
        if self.model.as_ref().is_some_and(|name| *name != model.name) {
            return Err(ApiError::UnknownModel { served: model.name.clone() });
        }
        let sampling = self.sampling(model);
        let detokenizer = Detokenizer::new(matches!(self.input, Input::Chat { .. }));
        let (prompt, echo) = tokenize(self.input, self.echo, &served)?;
        let wanted = self.max_tokens.or(default_max_tokens).unwrap_or(u32::MAX);
        let room = (served.context as usize).checked_sub(prompt.len()).filter(|&room| room > 0 || wanted == 0);
        let room = room.ok_or_else(|| too_long(format!("{} tokens", prompt.len()), served.context))?;
        let work = spillway_proto::Request {
            prompt,
            generated: Vec::new(),
            sampling: Some(sampling),
            max_tokens: wanted.min(room as u32),
            stop_token_ids: if self.ignore_eos { Vec::new() } else { model.stop_token_ids.clone() },
            top_logprobs: self.logprobs.unwrap_or(0),
            score_prompt_from: (self.echo && self.logprobs.is_some()).then_some(1),
            ..Default::default()
        };
        Ok(Job { model: served.model, work, stop: self.stop, echo, detokenizer })
    }

    fn sampling(&self, model: &Model) -> Sampling {
        let temperature = self.temperature.or(model.defaults.temperature).unwrap_or(1.0);
        let top_p = self.top_p.or(model.defaults.top_p).unwrap_or(1.0);
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        if temperature < MIN_TEMPERATURE || top_p == 0.0 {
            return Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, seed, min_p: 0.0 };
        }
        let top_k = self.top_k.or(model.defaults.top_k).filter(|&k| k < model.vocab_size).unwrap_or(0);
        Sampling { temperature, top_k, top_p, seed, min_p: 0.0 }
    }
}

fn tokenize(input: Input, echo: bool, Served { model, context }: &Served) -> Result<(Vec<u32>, Option<Echo>)> {
    let param = if matches!(input, Input::Chat { .. }) { "messages" } else { "prompt" };
    let check_size = |text: &str| match text.len() {
        0 => Err(ApiError::parameter(param, "must not be empty")),
        bytes if bytes / MAX_BYTES_PER_TOKEN > *context as usize => Err(too_long(format!("{bytes} bytes"), *context)),
        _ => Ok(()),
    };
    let untokenizable = |error| ApiError::parameter(param, format!("cannot be tokenized: {error}"));
    let (ids, echo) = match input {
        Input::Chat { messages, variables } => {
            let text = render(model, &messages, &variables)?;
            check_size(&text)?;
            // The template has already put in whatever marks the model wants.
            (model.vocabulary.encode(&text, false).map_err(untokenizable)?, None)
        }
        Input::Text(text) => {
            check_size(&text)?;
            if echo {
                let (ids, offsets) = model.vocabulary.encode_with_offsets(&text).map_err(untokenizable)?;
                (ids, Some(Echo { text, offsets }))
            } else {
                (model.vocabulary.encode(&text, true).map_err(untokenizable)?, None)
            }
        }
        Input::Tokens(ids) => {
            let echo = (echo && ids.len() <= *context as usize).then(|| spell_out(model, &ids));
            (ids, echo)
        }
    };
    if ids.is_empty() {
        return Err(ApiError::parameter(param, "must have at least one token"));
    }
    if let Some(id) = ids.iter().find(|&&id| id >= model.vocab_size) {
        return Err(ApiError::parameter(param, format!("has token id {id}; ids must be below {}", model.vocab_size)));
    }
    Ok((ids, echo))
}

fn render(model: &Model, messages: &[Value], variables: &Map<String, Value>) -> Result<String> {
    let template =
        model.template.as_ref().map_err(|why| ApiError::BadRequest(format!("{why}; use /v1/completions")))?;
    let refused = |error| ApiError::parameter("messages", format!("were refused by the chat template: {error}"));
    template.render(messages, variables).map_err(refused)
}

fn spell_out(model: &Model, ids: &[u32]) -> Echo {
    let mut detokenizer = Detokenizer::new(true);
    let (mut text, mut offsets, mut length) = (String::new(), Vec::new(), 0);
    for &id in ids {
        let piece = detokenizer.push(&model.vocabulary, id);
        offsets.push(length);
        length += piece.chars().count();
        text += &piece;
    }
    Echo { text: text + &detokenizer.flush(), offsets }
}

fn too_long(size: String, context: u32) -> ApiError {
    ApiError::ContextLengthExceeded(format!(
        "the maximum context length is {context} tokens, reply included, but the prompt has {size}; shorten it"
    ))
}
