//! A request as the gRPC side holds it: its tokens, its span, and the events on their way to its gateway.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Instant,
};

use spillway_proto::{Admit, Event, Finish, FinishReason, Request, Token, Update};
use spillway_telemetry::metric;
use tokio::sync::mpsc;
use tracing::Span;

use super::request;
use crate::core::{Cause, ModelId};

/// Bytes of events that may wait for a reader.
const MAX_BACKLOG: usize = 2 << 20;

pub struct Client {
    pub request: Request,
    /// `None` if it is refused before it has one.
    pub model: Option<ModelId>,
    pub span: Span,
    epoch: u64,
    attempt: u32,
    /// The id of the worker that has it, or had it last.
    worker: String,
    waiting_since: Instant,
    told_cached: bool,
    outcome: &'static str,
    /// Sending never waits, so a slow reader stalls nobody.
    events: mpsc::UnboundedSender<Event>,
    backlog: Arc<AtomicUsize>,
}

pub struct Reader {
    events: mpsc::UnboundedReceiver<Event>,
    backlog: Arc<AtomicUsize>,
}

impl Reader {
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events
            .poll_recv(context)
            .map(|event| event.inspect(|event| _ = self.backlog.fetch_sub(size(event), Relaxed)))
    }
}

/// The memory that an event takes.
fn size(event: &Event) -> usize {
    let tokens = event.prompt_scores.iter().chain(&event.tokens);
    size_of::<Event>() + tokens.map(|token| size_of::<Token>() + size_of_val(&*token.top)).sum::<usize>()
}

impl Client {
    pub fn new(mut request: Request, epoch: u64) -> (Self, Reader) {
        let origin = request.origin.clone().unwrap_or_default();
        let span = spillway_telemetry::request_span("scheduler", &origin.request_id, &origin.traceparent);
        span.record("prompt_tokens", request.prompt.len() as i64);
        // Where traces are off, the worker's span hangs from the gateway's.
        let own = spillway_telemetry::traceparent(&span);
        if !own.is_empty() {
            request.origin.get_or_insert_default().traceparent = own;
        }
        let ((sender, events), backlog) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let client = Self {
            request,
            model: None,
            span,
            epoch,
            attempt: 0,
            worker: String::new(),
            waiting_since: Instant::now(),
            told_cached: false,
            outcome: "moved",
            events: sender,
            backlog: backlog.clone(),
        };
        (client, Reader { events, backlog })
    }

    pub fn admit(&mut self, request_id: u64, attempt: u32, rank: u64, worker: &str) -> Admit {
        metrics::histogram!(metric::QUEUE_WAIT).record(self.waiting_since.elapsed());
        tracing::debug!(parent: &self.span, worker, attempt, "a request is admitted");
        (self.attempt, self.worker) = (attempt, worker.into());
        Admit { request_id, attempt, rank, request: Some(self.request.clone()) }
    }

    pub fn requeue(&mut self, cause: Cause) {
        self.waiting_since = Instant::now();
        let cause = match cause {
            Cause::Lost => "lost",
            Cause::Drained => "drain",
            Cause::Preempted => {
                tracing::debug!(parent: &self.span, worker = self.worker, "a request is preempted");
                return metrics::counter!(metric::PREEMPTIONS).increment(1);
            }
        };
        tracing::info!(parent: &self.span, worker = self.worker, cause, "a request moves to another worker");
        metrics::counter!(metric::MIGRATIONS, "cause" => cause).increment(1);
    }

    pub fn deliver(&mut self, update: Update) {
        request::advance(&mut self.request, &update);
        let Update { prompt_scores, tokens, finish, cached_tokens, .. } = update;
        let cached_tokens = cached_tokens.filter(|_| !std::mem::replace(&mut self.told_cached, true));
        cached_tokens.inspect(|&tokens| _ = self.span.record("cached_tokens", i64::from(tokens)));
        let event = Event { prompt_scores, tokens, finish, cached_tokens, ..Default::default() };
        if event != Event::default() {
            self.send(event);
        }
    }

    pub fn end(mut self, finish: Finish) {
        self.send(Event { finish: Some(finish), ..Default::default() });
    }

    /// Says too that the model goes on with other metadata, on which the gateway may start the request over.
    pub fn end_as_replaced(mut self, finish: Finish) {
        self.send(Event { finish: Some(finish), replaced: true, ..Default::default() });
    }

    pub fn cancel(mut self) {
        self.outcome = "cancelled";
    }

    /// Whether its reader is so far behind that nothing more should be made for it.
    pub fn lags(&self) -> bool {
        self.backlog.load(Relaxed) > MAX_BACKLOG
    }

    pub fn send(&mut self, event: Event) {
        if let Some(finish) = &event.finish {
            use FinishReason::*;
            self.outcome = match finish.reason() {
                Stop | Length => "ok",
                Invalid | TooLong => "invalid",
                QueueFull => "overloaded",
                Unavailable => "unavailable",
                Failed | Preempted | Unspecified => "failed",
            };
            if matches!(finish.reason(), Unavailable | Failed | Preempted | Unspecified) {
                spillway_telemetry::mark_failed(&self.span, &finish.message);
            }
        }
        self.backlog.fetch_add(size(&event), Relaxed);
        // This fails only if the reader has hung up, and then its cancellation is on the way.
        let _ = self.events.send(Event { epoch: self.epoch, attempt: self.attempt, ..event });
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.span.record("outcome", self.outcome).record("generated_tokens", self.request.generated.len() as i64);
        if self.attempt > 0 {
            self.span.record("worker", &self.worker).record("attempt", i64::from(self.attempt));
        }
        tracing::debug!(parent: &self.span, "a request left: {}", self.outcome);
    }
}
