//! The one request that every API is translated to, and its way to token ids.

use std::collections::HashMap;
use std::sync::Arc;

use spillway_proto::{Penalties, Sampling};

use super::cache_scope::CacheSalt;
use super::media;
use crate::chat::Model;
use crate::chat::{Conversation, Output, Parser};
use crate::cluster::ServedModel;
use crate::config::Config;
use crate::error::{ApiError, Result};
use crate::tokenizer::{Detokenizer, untokenizable};

/// Dividing logits by less than this could overflow, and sampling is greedy in all but name.
const MIN_TEMPERATURE: f32 = 1e-5;

/// Over all the choices of a request: tokens whose log-probabilities wait in memory, and bytes that are echoed.
const MAX_SCORED_TOKENS: usize = 1 << 17;
const MAX_ECHOED_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq)]
pub enum Input {
    Chat(Box<Conversation>),
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Debug)]
pub struct Request {
    pub model: Option<String>,
    /// The name of a hosted model, which an agent sends unless it is told otherwise, stands for the default model.
    pub hosted_names: bool,
    pub input: Input,
    pub sampling: SamplingParams,
    pub max_tokens: Option<u32>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// How many replies to generate.
    pub choices: u32,
    /// Report log-probabilities, with this many alternatives for each token.
    pub logprobs: Option<u32>,
    /// Begin the reply with the prompt.
    pub echo: bool,
    pub stream: bool,
    pub cache_salt: CacheSalt,
}

/// How tokens are sampled. What is absent follows the model's defaults.
#[derive(Debug)]
pub struct SamplingParams {
    pub temperature: Option<f32>,
    /// `false` is greedy, whatever the temperature. `true` samples even if the model is greedy by default.
    pub do_sample: Option<bool>,
    /// 0 keeps every token.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: HashMap<u32, f32>,
}

/// A request that fits the model, ready for the scheduler.
#[derive(Clone)]
pub struct Job {
    pub model: Arc<Model>,
    pub work: spillway_proto::Request,
    /// The output limit is all the room that the context has left.
    pub fills_context: bool,
    pub choices: u32,
    pub stop: Vec<String>,
    pub echo: Option<Echo>,
    /// In the state that the first generated token finds it in.
    pub decoder: OutputDecoder,
    /// What the model could not take of the request as it was.
    pub notice: Option<String>,
}

/// What turns generated tokens into text.
#[derive(Clone)]
pub enum OutputDecoder {
    Plain(Detokenizer),
    Chat(Box<Parser>),
}

#[derive(Clone)]
pub struct Echo {
    pub text: String,
    /// Characters before each token of the prompt.
    pub offsets: Vec<usize>,
}

impl Request {
    /// Whether preparing it may compile a grammar or fetch an image, which is slow however short the request is.
    pub fn may_be_slow(&self) -> bool {
        matches!(&self.input, Input::Chat(it) if !it.tools.is_empty() || it.output != Output::Text || !it.images.is_empty())
    }

    /// Takes time in proportion to the prompt's length.
    pub fn prepare(self, ServedModel { model, context }: ServedModel, config: &Config, tenant: &str) -> Result<Job> {
        let wanted = self.max_tokens.or(config.max_output_tokens).or(model.defaults.max_tokens);
        let mut work = spillway_proto::Request {
            sampling: Some(self.sampling.sampling(&model)),
            penalties: self.sampling.penalties(&model)?,
            stop_token_ids: if self.ignore_eos { Vec::new() } else { model.stop_token_ids.clone() },
            top_logprobs: self.logprobs.unwrap_or(0),
            score_prompt_from: (self.echo && self.logprobs.is_some()).then_some(1),
            cache_scope: self.cache_salt.scope(config, tenant),
            prefix_retention: self.cache_salt.retention(self.choices).into(),
            ..Default::default()
        };
        let (mut param, mut decoder, mut echo) = ("prompt", OutputDecoder::Plain(Detokenizer::new(false)), None);
        let mut notice = None;
        match self.input {
            Input::Chat(mut conversation) => {
                conversation.cache_scope = work.cache_scope.clone();
                param = conversation.names.messages;
                media::fetch(&mut conversation.images, &model, &config.allowed_media_domains)?;
                let prompt = conversation.prepare(&model, context, wanted)?;
                (work.prompt, work.images, work.reuse_points) = (prompt.tokens, prompt.images, prompt.reuse_points);
                (work.grammar, work.thinking) = (prompt.grammar, prompt.thinking);
                (decoder, notice) = (OutputDecoder::Chat(Box::new(prompt.parser)), prompt.notice);
            }
            Input::Text(text) => (work.prompt, echo) = tokenize(&model, text, self.echo, context)?,
            Input::Tokens(ids) => {
                echo = (self.echo && ids.len() <= context as usize).then(|| spell_out(&model, &ids));
                work.prompt = ids;
            }
        }
        if work.prompt.is_empty() {
            return Err(ApiError::parameter(param, "must have at least one token"));
        }
        check_ids(&model, param, &work.prompt)?;
        let (tokens, wanted) = (work.prompt.len(), wanted.unwrap_or(u32::MAX));
        let room = (context as usize).checked_sub(tokens).filter(|&room| room > 0 || wanted == 0);
        let room = room.ok_or(ApiError::PromptTooLong { tokens, estimated: false, context })? as u32;
        work.max_tokens = wanted.min(room);
        let choices = self.choices as usize;
        if echo.as_ref().is_some_and(|echo| echo.text.len() * choices > MAX_ECHOED_BYTES) {
            let problem = format!("may repeat at most {MAX_ECHOED_BYTES} bytes over all choices; lower `n`");
            return Err(ApiError::parameter("echo", problem));
        }
        if self.logprobs.is_some() && choices > 1 {
            let echoed = if self.echo { tokens } else { 0 };
            let left = (MAX_SCORED_TOKENS / choices).checked_sub(echoed).ok_or_else(too_many_scores)? as u32;
            // A stream holds none of the tokens that it generates.
            if !self.stream && work.max_tokens > left {
                if self.max_tokens.is_some() || left == 0 {
                    return Err(too_many_scores());
                }
                work.max_tokens = left;
            }
        }
        let fills_context = work.max_tokens == room;
        let stop = if self.stop.is_empty() { model.defaults.stop_strings.clone() } else { self.stop };
        Ok(Job { model, work, fills_context, choices: self.choices, stop, echo, decoder, notice })
    }
}

fn too_many_scores() -> ApiError {
    let problem = format!(
        "is too high for `logprobs`: all choices together may have {MAX_SCORED_TOKENS} tokens, counting an echoed \
         prompt and, unless the reply is streamed, `max_tokens`"
    );
    ApiError::parameter("n", problem)
}

impl SamplingParams {
    fn sampling(&self, model: &Model) -> Sampling {
        let usual = model.defaults.temperature.filter(|&usual| usual > 0.0 || self.do_sample.is_none());
        let temperature = self.temperature.or(usual).unwrap_or(1.0);
        let top_p = self.top_p.or(model.defaults.top_p).unwrap_or(1.0);
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        if temperature < MIN_TEMPERATURE || top_p == 0.0 || self.do_sample == Some(false) {
            return Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, seed, min_p: 0.0 };
        }
        let top_k = self.top_k.or(model.defaults.top_k).filter(|&k| k < model.vocab_size).unwrap_or(0);
        Sampling { temperature, top_k, top_p, seed, min_p: self.min_p.or(model.defaults.min_p).unwrap_or(0.0) }
    }

    /// Absent if they would change nothing.
    fn penalties(self, model: &Model) -> Result<Option<Penalties>> {
        check_ids(model, "logit_bias", self.logit_bias.keys())?;
        let mut bias = model.defaults.logit_bias.clone();
        for (id, amount) in self.logit_bias {
            *bias.entry(id).or_default() += amount;
        }
        let penalties = Penalties {
            repetition: self.repetition_penalty.or(model.defaults.repetition_penalty).unwrap_or(1.0),
            presence: self.presence_penalty.or(model.defaults.presence_penalty).unwrap_or(0.0),
            frequency: self.frequency_penalty.or(model.defaults.frequency_penalty).unwrap_or(0.0),
            bias,
        };
        Ok((penalties != Penalties { repetition: 1.0, ..Default::default() }).then_some(penalties))
    }
}

pub fn check_ids<'a>(model: &Model, param: &str, ids: impl IntoIterator<Item = &'a u32>) -> Result<()> {
    match ids.into_iter().find(|&&id| id >= model.vocab_size) {
        Some(id) => {
            Err(ApiError::parameter(param, format!("has token id {id}; ids must be below {}", model.vocab_size)))
        }
        None => Ok(()),
    }
}

fn tokenize(model: &Model, text: String, echo: bool, context: u32) -> Result<(Vec<u32>, Option<Echo>)> {
    if text.is_empty() {
        return Err(ApiError::parameter("prompt", "must not be empty"));
    }
    let (ids, offsets) =
        model.vocabulary.encode_prompt(&text, context).map_err(|error| untokenizable("prompt", error))?;
    Ok((ids, echo.then_some(Echo { text, offsets })))
}

pub fn spell_out(model: &Model, ids: &[u32]) -> Echo {
    let mut detokenizer = Detokenizer::new(true);
    let (mut text, mut offsets, mut length) = (String::new(), Vec::new(), 0);
    for &id in ids {
        let delta = detokenizer.push(&model.vocabulary, id);
        offsets.push(length);
        length += delta.chars().count();
        text += &delta;
    }
    Echo { text: text + &detokenizer.flush(), offsets }
}
