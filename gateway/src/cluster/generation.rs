//! One request's tokens, each once and in order. The request is resubmitted when its scheduler is lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use spillway_proto::{Event, Finish, FinishReason, GenerateRequest, Request, Token};
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use super::pin::ModelPin;
use super::tracker::{RequestTracker, TokenCounts};
use super::view::SCHEDULER_REMEDY;
use super::{Cluster, Phase, RETRY_PAUSE};
use crate::chat::Model;
use crate::error::{ApiError, Result};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Stop,
    Length,
}

pub enum Step {
    /// The score of the next prompt token, from the second on.
    Scored(Token),
    Generated(Token),
    Finished(Outcome),
}

/// Dropping it cancels the request.
pub struct Generation {
    progress: Progress,
    closing: BoxFuture<'static, ()>,
}

struct Progress {
    cluster: Arc<Cluster>,
    tracker: RequestTracker,
    model: String,
    pin: ModelPin,
    /// The metadata that it was last submitted for.
    metadata_digest: String,
    /// Its `outcome` is that this metadata has been replaced.
    replaced: bool,
    /// Kept up to date with what has arrived, so that it can be submitted again as it is.
    log: Request,
    link: Option<Link>,
    /// A scheduler has queued the request.
    accepted: bool,
    /// How much longer to try for a scheduler. Only progress renews it, so a crash loop cannot hold a request for ever.
    retry_budget: Duration,
    arrived: VecDeque<Step>,
    outcome: Option<Result<Outcome>>,
    cached: Option<usize>,
    last_token_at: Option<Instant>,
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
    pub async fn start(
        cluster: &Arc<Cluster>,
        tracker: &RequestTracker,
        model: &Model,
        request: Request,
    ) -> Result<Self> {
        cluster.metrics.active.increment(1);
        let progress = Progress {
            cluster: cluster.clone(),
            tracker: tracker.clone(),
            model: cluster.view().scheduler_name(model),
            pin: tracker.pin(&model.digest),
            metadata_digest: model.digest.clone(),
            replaced: false,
            log: Request { origin: Some(tracker.origin()), tenant: tracker.tenant().into(), ..request },
            link: None,
            accepted: false,
            retry_budget: cluster.config.resubmit_deadline,
            arrived: VecDeque::new(),
            outcome: None,
            cached: None,
            last_token_at: None,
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
        step.inspect_err(|error| self.progress.tracker.fail(error))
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
        self.progress.tracker.span()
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
        self.cluster.metrics.active.decrement(1);
        let (prompt, generated) = (self.log.prompt.len(), self.log.generated.len());
        self.tracker.end_choice(TokenCounts { prompt, cached: self.cached.unwrap_or(0), generated }, self.complete);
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
        if self.pin.has_used(&self.metadata_digest) {
            return false;
        }
        let successor = self.cluster.await_new_weights(&self.model, &self.metadata_digest).await;
        let moved = successor.is_some_and(|successor| self.pin.repin(&self.metadata_digest, successor));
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
        let (link, first) = timeout(self.retry_budget, self.connect()).await.map_err(|_| {
            ApiError::unavailable("the scheduler was lost and did not come back in time", SCHEDULER_REMEDY)
        })?;
        self.retry_budget = self.retry_budget.saturating_sub(started.elapsed());
        if std::mem::replace(&mut self.accepted, true) {
            self.cluster.metrics.resubmissions.increment(1);
            tracing::debug!(parent: self.tracker.span(), "the request was submitted again");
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
            self.metadata_digest = self.pin.digest();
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
        let is_first = self.last_token_at.is_none() && !(event.tokens.is_empty() && event.prompt_scores.is_empty());
        if is_first && !self.pin.claim(&self.metadata_digest) {
            // Another choice has moved on to new weights, so this one must too.
            self.link = None;
            return;
        }
        let (before, cached) = (self.log.generated.len(), event.cached_tokens);
        let scored = event.prompt_scores.into_iter().all(|token| self.record_score(token));
        if scored && event.tokens.into_iter().all(|token| self.record_generated(token)) {
            (self.outcome, self.replaced) = (event.finish.map(outcome_of), event.replaced);
        } else {
            // Something went missing. A fresh submission takes up where the log ends.
            self.link = None;
        }
        self.measure(self.log.generated.len() - before, cached);
    }

    fn measure(&mut self, generated: usize, cached: Option<u32>) {
        let (metrics, prompt) = (&self.cluster.metrics, self.log.prompt.len());
        if self.cached.is_none() && (cached.is_some() || !self.arrived.is_empty()) {
            let cached = *self.cached.insert(prompt.min(cached.unwrap_or(0) as usize));
            metrics.prompt_tokens.increment(prompt as u64);
            metrics.cached_tokens.increment(cached as u64);
        }
        if generated > 0 {
            let now = Instant::now();
            metrics.generated_tokens.increment(generated as u64);
            match self.last_token_at.replace(now) {
                None => metrics.first_token.record(now.into_std() - self.tracker.arrived()),
                Some(last) => metrics.between_tokens.record_many((now - last) / generated as u32, generated),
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

    fn record_generated(&mut self, token: Token) -> bool {
        let (index, wanted) = (token.index as usize, self.log.generated.len());
        if index > wanted || !self.prompt_is_scored() {
            return false;
        }
        if index == wanted {
            self.log.generated.push(token.id);
            self.advance(Step::Generated(token));
        }
        true
    }

    fn advance(&mut self, step: Step) {
        self.retry_budget = self.cluster.config.resubmit_deadline;
        self.arrived.push_back(step);
    }

    fn prompt_is_scored(&self) -> bool {
        self.log.score_prompt_from.is_none_or(|next| next as usize >= self.log.prompt.len())
    }

    /// The finish reason, if the scheduler was lost with nothing else left to send.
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
