//! A request's tokens: checked on arrival, and kept current so that it can resume.

use spillway_proto::{ExtraKeys, Finish, FinishReason, Request, Update, prefix_hashes};

use crate::core::{Lengths, Prefixes};

const MAX_TOP_LOGPROBS: u32 = 20;

pub fn lengths(request: &Request) -> Lengths {
    Lengths {
        prompt: request.prompt.len() as u64,
        generated: request.generated.len() as u64,
        max_tokens: request.max_tokens.into(),
    }
}

/// None while the model has had no worker to give the size of a page.
pub fn prefixes(request: &Request, page_tokens: u32) -> Prefixes {
    if page_tokens == 0 {
        return Prefixes::default();
    }
    let tokens = [&*request.prompt, &request.generated].concat();
    let keys = ExtraKeys::of(request, page_tokens as usize);
    let hashes = prefix_hashes(&keys, &tokens, page_tokens as usize);
    Prefixes { page_tokens: page_tokens.into(), hashes: hashes.collect() }
}

/// The memory of the parts that a client can make large.
pub fn bytes(request: &Request) -> usize {
    const BIAS_BYTES: usize = 16;
    let biases = request.penalties.as_ref().map_or(0, |penalties| penalties.bias.len());
    let images: usize = request.images.iter().map(|image| image.file.len()).sum();
    size_of_val(&*request.prompt) + images + request.grammar.len() + biases * BIAS_BYTES
}

/// Why no worker could ever run the request, if so.
pub fn fault(request: &Request) -> Option<&'static str> {
    let Some(sampling) = &request.sampling else { return Some("the request has no sampling settings") };
    let (penalties, thinking) = (request.penalties.as_ref(), request.thinking.as_ref());
    let rules = [
        (!request.prompt.is_empty(), "the prompt is empty"),
        (request.generated.len() <= request.max_tokens as usize, "more tokens were generated than max_tokens allows"),
        (sampling.temperature.is_finite() && sampling.temperature >= 0.0, "temperature must be 0 or more"),
        ((0.0..=1.0).contains(&sampling.top_p), "top_p must be from 0 to 1"),
        ((0.0..=1.0).contains(&sampling.min_p), "min_p must be from 0 to 1"),
        (
            penalties.is_none_or(|p| p.repetition.is_finite() && p.repetition >= 0.0),
            "repetition_penalty must be above 0",
        ),
        (penalties.is_none_or(|p| p.presence.is_finite()), "presence_penalty must be finite"),
        (penalties.is_none_or(|p| p.frequency.is_finite()), "frequency_penalty must be finite"),
        (penalties.is_none_or(|p| p.bias.values().all(|bias| bias.is_finite())), "logit_bias must be finite"),
        (thinking.is_none_or(|t| !t.closer.is_empty()), "a thinking budget needs the tokens that close the block"),
        (
            thinking.is_none_or(|t| t.closing.windows(t.closer.len().max(1)).any(|run| run == t.closer)),
            "the tokens that a thinking budget forces must close the block",
        ),
        (request.reuse_points.is_sorted(), "reuse points must rise"),
        (
            request.reuse_points.last().is_none_or(|&point| point as usize <= request.prompt.len()),
            "reuse points must lie within the prompt",
        ),
        (request.top_logprobs <= MAX_TOP_LOGPROBS, "top_logprobs must be 20 or less"),
        (request.score_prompt_from != Some(0), "the first token of a prompt has no score"),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, fault)| fault)
}

/// The finish of a request that has no work left.
pub fn finished(request: &Request) -> Option<Finish> {
    if request.generated.last().is_some_and(|id| request.stop_token_ids.contains(id)) {
        return Some(Finish::new(FinishReason::Stop, ""));
    }
    let scoring = request.score_prompt_from.is_some_and(|from| (from as usize) < request.prompt.len());
    (!scoring && request.generated.len() >= request.max_tokens as usize).then(|| Finish::new(FinishReason::Length, ""))
}

pub fn advance(request: &mut Request, update: &Update) {
    request.generated.extend(update.tokens.iter().map(|token| token.id));
    if let Some(last) = update.prompt_scores.last() {
        request.score_prompt_from = Some(last.index.saturating_add(1));
    }
}
