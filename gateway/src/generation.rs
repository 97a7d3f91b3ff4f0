//! One request's tokens, each once and in order, however many schedulers it takes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use spillway_proto::{Event, Finish, FinishReason, GenerateRequest, Request, Token};
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use crate::binding::Binding;
use crate::caller::{Caller, Tokens};
use crate::cluster::{Cluster, Phase, RETRY_PAUSE};
use crate::error::{ApiError, Result};
use crate::model::Model;
use crate::view::SCHEDULER_REMEDY;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Stop,
    Length,
}

pub enum Step {
    /// The score of the next prompt token, from the second on.
    Scored(Token),
    Drawn(Token),
    Finished(Outcome),
}

/// Dropping it cancels the request.
pub struct Generation {
    progress: Progress,
    closing: BoxFuture<'static, ()>,
}

struct Progress {
    cluster: Arc<Cluster>,
    caller: Caller,
    model: String,
    binding: Binding,
    /// The card that it was last submitted for.
    metadata_digest: String,
    /// Its `outcome` is that this card has been replaced.
    replaced: bool,
    /// Kept up to date with what has arrived, so that it can be submitted again as it is.
    log: Request,
    link: Option<Link>,
    /// A scheduler has queued the request.
    accepted: bool,
    /// How much longer to try for a scheduler. Only progress renews it, so a crash loop cannot hold a request for ever.
    patience: Duration,
    arrived: VecDeque<Step>,
    outcome: Option<Result<Outcome>>,
    cached: Option<usize>,
    last_draw: Option<Instant>,
    /// The reply has reached its end, so that dropping the rest is no hang-up.
    complete: bool,
}

struct Link {
    events: Streaming<Event>,
    epoch: u64,
    attempt: u32,
}

impl Generation {
    /// Returns once a scheduler has queued the request, so that a refusal can still become an HTTP status.
    pub async fn start(cluster: &Arc<Cluster>, caller: &Caller, model: &Model, request: Request) -> Result<Self> {
        cluster.meters.active.increment(1);
        let progress = Progress {
            cluster: cluster.clone(),
            caller: caller.clone(),
            model: cluster.view().scheduler_name(model),
            binding: caller.binding(&model.digest),
            metadata_digest: model.digest.clone(),
            replaced: false,
            log: Request { origin: Some(caller.origin()), tenant: caller.tenant().into(), ..request },
            link: None,
            accepted: false,
            patience: cluster.config.resubmit_deadline,
            arrived: VecDeque::new(),
            outcome: None,
            cached: None,
            last_draw: None,
            complete: false,
        };
        let cluster = cluster.clone();
        let mut this = Self { progress, closing: async move { cluster.await_phase(Phase::Closing).await }.boxed() };
        unless(&mut this.closing, this.progress.enter()).await?;
        match this.progress.outcome.take_if(|outcome| outcome.is_err()) {
            Some(Err(error)) => Err(error),
            _ => Ok(this),
        }
    }

    /// Must not be called again after an error or [`Step::Finished`].
    pub async fn next(&mut self) -> Result<Step> {
        let step = unless(&mut self.closing, self.progress.step()).await;
        step.inspect_err(|error| self.progress.caller.fail(error))
    }

    /// Says that the reply has ended, be it at a stop string with tokens still to come.
    pub fn conclude(&mut self) {
        self.progress.complete = true;
    }

    /// How many of the prompt's tokens the first worker had cached.
    pub fn cached_tokens(&self) -> usize {
        self.progress.cached.unwrap_or(0)
    }

    pub fn span(&self) -> &tracing::Span {
        self.progress.caller.span()
    }
}

/// What has already arrived still goes out.
async fn unless<T>(closing: &mut BoxFuture<'static, ()>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        result = work => result,
        () = closing => Err(ApiError::unavailable("the server is shutting down", "send the request again")),
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.cluster.meters.active.decrement(1);
        let (prompt, generated) = (self.log.prompt.len(), self.log.generated.len());
        self.caller.end_choice(Tokens { prompt, cached: self.cached.unwrap_or(0), generated }, self.complete);
    }
}

impl Progress {
    async fn enter(&mut self) -> Result<()> {
        self.submit().await?;
        while self.replaced && self.move_on().await {
            self.submit().await?;
        }
        Ok(())
    }

    /// Gets ready to start over on the weights that have replaced its own, if the reply has no token yet and would be
    /// tokenized the same. Returns whether it has.
    async fn move_on(&mut self) -> bool {
        self.replaced = false;
        if self.binding.has_used(&self.metadata_digest) {
            return false;
        }
        let successor = self.cluster.await_new_weights(&self.model, &self.metadata_digest).await;
        let moved = successor.is_some_and(|successor| self.binding.rebind(&self.metadata_digest, successor));
        if moved {
            (self.outcome, self.link, self.accepted) = (None, None, false);
        }
        moved
    }

    async fn step(&mut self) -> Result<Step> {
        loop {
            if let Some(step) = self.arrived.pop_front() {
                return Ok(step);
            }
            if self.replaced {
                Box::pin(self.move_on()).await;
            }
            if let Some(outcome) = self.outcome.take() {
                return outcome.map(Step::Finished);
            }
            match &mut self.link {
                Some(link) => match link.events.message().await {
                    Ok(Some(event)) => self.apply(event),
                    _ => self.link = None,
                },
                None => match self.finish_in_log() {
                    Some(finish) => self.outcome = Some(Ok(finish)),
                    // Boxed, or each token would pay for moving a future that is so rarely needed.
                    None => Box::pin(self.submit()).await?,
                },
            }
        }
    }

    async fn submit(&mut self) -> Result<()> {
        let started = Instant::now();
        let (link, first) = timeout(self.patience, self.connect()).await.map_err(|_| {
            ApiError::unavailable("the scheduler was lost and did not come back in time", SCHEDULER_REMEDY)
        })?;
        self.patience = self.patience.saturating_sub(started.elapsed());
        if std::mem::replace(&mut self.accepted, true) {
            self.cluster.meters.resubmissions.increment(1);
            tracing::debug!(parent: self.caller.span(), "the request was submitted again");
        }
        self.link = Some(link);
        self.apply(first);
        Ok(())
    }

    async fn connect(&mut self) -> (Link, Event) {
        let mut again = self.accepted;
        loop {
            if std::mem::replace(&mut again, true) {
                sleep(RETRY_PAUSE).await;
            }
            // One task dials for all, so that thousands of waiting requests do not each try with a whole prompt.
            self.cluster.await_scheduler().await;
            self.metadata_digest = self.binding.digest();
            let request = GenerateRequest {
                request: Some(self.log.clone()),
                resumed: self.accepted,
                model: self.model.clone(),
                metadata_digest: self.metadata_digest.clone(),
            };
            if let Ok(mut events) = self.cluster.client().generate(request).await.map(tonic::Response::into_inner)
                && let Ok(Some(first)) = events.message().await
            {
                return (Link { events, epoch: first.epoch, attempt: first.attempt }, first);
            }
        }
    }

    fn apply(&mut self, event: Event) {
        match &mut self.link {
            Some(link) if event.epoch == link.epoch && event.attempt >= link.attempt => link.attempt = event.attempt,
            _ => return,
        }
        let is_first = self.last_draw.is_none() && !(event.tokens.is_empty() && event.prompt_scores.is_empty());
        if is_first && !self.binding.claim(&self.metadata_digest) {
            // Another choice has moved on to new weights, so this one must too.
            self.link = None;
            return;
        }
        let (before, cached) = (self.log.generated.len(), event.cached_tokens);
        let scored = event.prompt_scores.into_iter().all(|token| self.record_score(token));
        if scored && event.tokens.into_iter().all(|token| self.record_draw(token)) {
            (self.outcome, self.replaced) = (event.finish.map(outcome_of), event.replaced);
        } else {
            // Something went missing. A fresh submission takes up where the log ends.
            self.link = None;
        }
        self.measure(self.log.generated.len() - before, cached);
    }

    fn measure(&mut self, drawn: usize, cached: Option<u32>) {
        let (meters, prompt) = (&self.cluster.meters, self.log.prompt.len());
        if self.cached.is_none() && (cached.is_some() || !self.arrived.is_empty()) {
            let cached = *self.cached.insert(prompt.min(cached.unwrap_or(0) as usize));
            meters.prompt_tokens.increment(prompt as u64);
            meters.cached_tokens.increment(cached as u64);
        }
        if drawn > 0 {
            let now = Instant::now();
            meters.generated_tokens.increment(drawn as u64);
            match self.last_draw.replace(now) {
                None => meters.first_token.record(now.into_std() - self.caller.arrived()),
                Some(last) => meters.between_tokens.record_many((now - last) / drawn as u32, drawn),
            }
        }
    }

    /// Both recorders skip a repeat, and return false at a gap.
    fn record_score(&mut self, token: Token) -> bool {
        let Some(wanted) = self.log.score_prompt_from else { return true };
        let index = token.index;
        if index == wanted {
            self.log.score_prompt_from = Some(wanted + 1);
            self.advance(Step::Scored(token));
        }
        index <= wanted
    }

    fn record_draw(&mut self, token: Token) -> bool {
        let (index, wanted) = (token.index as usize, self.log.generated.len());
        if index > wanted || !self.prompt_is_scored() {
            return false;
        }
        if index == wanted {
            self.log.generated.push(token.id);
            self.advance(Step::Drawn(token));
        }
        true
    }

    fn advance(&mut self, step: Step) {
        self.patience = self.cluster.config.resubmit_deadline;
        self.arrived.push_back(step);
    }

    fn prompt_is_scored(&self) -> bool {
        self.log.score_prompt_from.is_none_or(|next| next as usize >= self.log.prompt.len())
    }

    /// The ending, if the scheduler was lost with nothing else left to send.
    fn finish_in_log(&self) -> Option<Outcome> {
        if self.log.generated.last().is_some_and(|id| self.log.stop_token_ids.contains(id)) {
            return Some(Outcome::Stop);
        }
        (self.prompt_is_scored() && self.log.generated.len() >= self.log.max_tokens as usize).then_some(Outcome::Length)
    }
}

fn outcome_of(finish: Finish) -> Result<Outcome> {
    match finish.reason() {
        FinishReason::Stop => Ok(Outcome::Stop),
        FinishReason::Length => Ok(Outcome::Length),
        _ => Err(finish.into()),
    }
}
