//! One request's tokens, each once and in order, however many schedulers it takes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use spillway_proto::{EndReason, Ending, Event, GenerateRequest, Request, Token};
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use crate::cluster::{Cluster, RETRY_PAUSE, SCHEDULER_REMEDY};
use crate::error::{ApiError, Result};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Finish {
    Stop,
    Length,
}

pub enum Step {
    /// The score of the next prompt token, from the second on.
    Scored(Token),
    Drawn(Token),
    Finished(Finish),
}

/// Dropping it cancels the request.
pub struct Generation {
    cluster: Arc<Cluster>,
    card_digest: String,
    /// Kept up to date with what has arrived, so that it can be submitted again as it is.
    log: Request,
    link: Option<Link>,
    resumed: bool,
    /// How much longer to try for a scheduler. Only progress renews it, so a crash loop cannot hold a request for ever.
    patience: Duration,
    arrived: VecDeque<Step>,
    outcome: Option<Result<Finish>>,
}

struct Link {
    events: Streaming<Event>,
    epoch: u64,
    attempt: u32,
}

impl Generation {
    /// Returns once a scheduler has queued the request, so that a refusal can still become an HTTP status.
    pub async fn start(cluster: Arc<Cluster>, card_digest: String, request: Request) -> Result<Self> {
        let patience = cluster.config.resubmit_deadline;
        let arrived = VecDeque::new();
        let mut this =
            Self { cluster, card_digest, log: request, link: None, resumed: false, patience, arrived, outcome: None };
        this.submit().await?;
        match this.outcome.take_if(|outcome| outcome.is_err()) {
            Some(Err(error)) => Err(error),
            _ => Ok(this),
        }
    }

    /// Must not be called again after an error or [`Step::Finished`].
    pub async fn next(&mut self) -> Result<Step> {
        let mut closing = self.cluster.closing.subscribe();
        tokio::select! {
            biased;
            _ = closing.wait_for(|closing| *closing) => {
                Err(ApiError::unavailable("the server is shutting down", "send the request again"))
            }
            step = self.step() => step,
        }
    }

    async fn step(&mut self) -> Result<Step> {
        loop {
            if let Some(step) = self.arrived.pop_front() {
                return Ok(step);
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
                    None => {
                        self.resumed = true;
                        self.submit().await?;
                    }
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
        self.link = Some(link);
        self.apply(first);
        Ok(())
    }

    async fn connect(&mut self) -> (Link, Event) {
        loop {
            if self.resumed {
                sleep(RETRY_PAUSE).await;
            }
            let request =
                GenerateRequest { request: Some(self.log.clone()), resumed: self.resumed, ..Default::default() };
            if let Ok(mut events) = self.cluster.client().generate(request).await.map(tonic::Response::into_inner)
                && let Ok(Some(first)) = events.message().await
            {
                return (Link { events, epoch: first.epoch, attempt: first.attempt }, first);
            }
            self.resumed = true;
        }
    }

    fn apply(&mut self, event: Event) {
        if self.resumed && self.model_changed() {
            self.outcome = Some(Err(ApiError::unavailable("the model was replaced during the request", "")));
            return;
        }
        match &mut self.link {
            Some(link) if event.epoch == link.epoch && event.attempt >= link.attempt => link.attempt = event.attempt,
            _ => return,
        }
        let scored = event.prompt_scores.into_iter().all(|token| self.record_score(token));
        if scored && event.tokens.into_iter().all(|token| self.record_draw(token)) {
            self.outcome = event.ending.map(finish);
        } else {
            // Something went missing. A fresh submission takes up where the log ends.
            self.link = None;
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
    fn finish_in_log(&self) -> Option<Finish> {
        if self.log.generated.last().is_some_and(|id| self.log.stop_token_ids.contains(id)) {
            return Some(Finish::Stop);
        }
        (self.prompt_is_scored() && self.log.generated.len() >= self.log.max_tokens as usize).then_some(Finish::Length)
    }

    fn model_changed(&self) -> bool {
        let view = self.cluster.view();
        view.state.as_ref().is_some_and(|state| !state.card_digest.is_empty() && state.card_digest != self.card_digest)
    }
}

fn finish(ending: Ending) -> Result<Finish> {
    match ending.reason() {
        EndReason::Stop => Ok(Finish::Stop),
        EndReason::Length => Ok(Finish::Length),
        _ => Err(ending.into()),
    }
}
