//! A sanity check: whether a checkpoint below a precision floor still heeds its prompt.
//!
//! Prompts of different random tokens all end in the same few. Even a ruined model answers to the latest token, so that
//! is the yardstick: the earlier tokens must move its predictions by some part of what the latest one does. A ratio
//! needs no sound model to compare with, and holds for random weights as for trained ones.

use spillway_ir::{
    Backend, Batch, Error, MAX_TOP_LOGPROBS, PAGE_TOKENS, Result, SampleRequest, Sampling, Sequence, Token,
};

use crate::engine::Limits;
use crate::startup::retry::{Failure, Retry};
use crate::status::Status;
use crate::weights::WeightFiles;

const PROMPTS: usize = 6;
const OWN_TOKENS: usize = 24;
const SHARED_TOKENS: usize = 8;
/// The last positions, whose predictions are compared.
const COMPARED: usize = 4;
/// The precision of bfloat16, in which models are trained. The latest token may rightly outweigh the rest by far, so
/// only an effect that rounding would hide shows a ruined model.
const MIN_CONTEXT_EFFECT: f32 = 1.0 / 256.0;
const _: () = assert!(OWN_TOKENS + SHARED_TOKENS <= PAGE_TOKENS);

/// The likeliest ids with their log-probabilities, best first.
type Prediction = Vec<(u32, f32)>;

/// `precision_warning` names the tensors that are below their floor. The back end must have both of the model's ends,
/// and be idle.
pub fn run(
    backend: &mut dyn Backend,
    limits: &Limits,
    precision_warning: &str,
    files: &WeightFiles,
    status: &Status,
) -> std::result::Result<(), Failure> {
    status.loading("trying the checkpoint", 0, 0);
    let effect = context_effect(backend, limits);
    files.verify().map_err(|error| Failure::reload(error, status))?;
    let effect = effect?;
    if effect >= MIN_CONTEXT_EFFECT {
        tracing::info!(context_effect = effect, "the checkpoint is below a precision floor, but heeds its prompt");
        return Ok(());
    }
    let reason = format!(
        "the model ignores its prompt: in a trial, earlier tokens moved its predictions {:.2}% as much as the latest \
         one did; {precision_warning}",
        100.0 * effect
    );
    let error = Error::unavailable(reason, "point --model at a checkpoint that keeps those tensors at their floor");
    Err(Failure { error, retry: Retry::OnceReplaced(files.snapshot()) })
}

fn context_effect(backend: &mut dyn Backend, limits: &Limits) -> Result<f32> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |count| Vec::from_iter((0..count).map(|_| Token::Id(rng.u32(..limits.unpadded_vocab as u32))));
    let finish = random(SHARED_TOKENS);
    let runs = (0..PROMPTS).map(|_| predict(backend, limits, &[random(OWN_TOKENS), finish.clone()].concat()));
    let runs = runs.collect::<Result<Vec<_>>>()?;

    let (mut by_context, mut by_token) = (0.0, 0.0);
    for (prompt, run) in runs.iter().enumerate() {
        for (position, prediction) in run.iter().enumerate() {
            by_context += distance(prediction, &runs[(prompt + 1) % PROMPTS][position]);
            by_token += distance(prediction, &run[(position + 1) % run.len()]);
        }
    }
    Ok(by_context / by_token.max(f32::MIN_POSITIVE))
}

/// Prefills a prompt in the first page and state slot.
fn predict(backend: &mut dyn Backend, limits: &Limits, prompt: &[Token]) -> Result<Vec<Prediction>> {
    let (mut predictions, mut position) = (Vec::new(), 0);
    for tokens in prompt.chunks(limits.prefill_tokens) {
        let rows = tokens.len();
        let sample_request = |row| SampleRequest {
            row,
            sampling: Sampling::GREEDY,
            forced: None,
            token_slot: None,
            top_logprobs: MAX_TOP_LOGPROBS,
        };
        backend.launch(&Batch {
            tokens: tokens.into(),
            sequences: vec![Sequence { rows, position, pages: vec![0], ..Sequence::default() }],
            sample_requests: (0..rows)
                .filter(|row| position + row + COMPARED >= prompt.len())
                .map(sample_request)
                .collect(),
            ..Batch::default()
        })?;
        predictions.extend(backend.collect()?.into_iter().map(|sampled| sampled.top));
        position += rows;
    }
    Ok(predictions)
}

/// The Euclidean distance between log-probabilities. An id that one side does not list counts as its least likely.
fn distance(a: &Prediction, b: &Prediction) -> f32 {
    let logprob = |of: &Prediction, id| of.iter().find(|it| it.0 == id).or(of.last()).map_or(0.0, |it| it.1);
    a.iter().chain(b).map(|&(id, _)| (logprob(a, id) - logprob(b, id)).powi(2)).sum::<f32>().sqrt()
}
