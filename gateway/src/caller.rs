//! Who asked for a completion, and the one account of how it went: metrics, a span and a line in the log.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use metrics::{Counter, Gauge, Histogram};
use spillway_proto::Origin;
use spillway_telemetry::{mark_failed, metric, request_span, traceparent};
use tracing::Span;

use crate::binding::Binding;
use crate::cluster::Cluster;
use crate::error::ApiError;
use crate::guard::{Arrival, Tenant};

/// The series that have no labels, looked up once.
pub struct Meters {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub resubmissions: Counter,
    pub active: Gauge,
}

impl Meters {
    pub fn new() -> Self {
        Self {
            first_token: metrics::histogram!(metric::TIME_TO_FIRST_TOKEN),
            between_tokens: metrics::histogram!(metric::TIME_BETWEEN_TOKENS),
            prompt_tokens: metrics::counter!(metric::PROMPT_TOKENS),
            cached_tokens: metrics::counter!(metric::CACHED_PROMPT_TOKENS),
            generated_tokens: metrics::counter!(metric::GENERATED_TOKENS),
            resubmissions: metrics::counter!(metric::RESUBMISSIONS),
            active: metrics::gauge!(metric::ACTIVE_REQUESTS),
        }
    }
}

/// One HTTP request, however many choices it has. The account is closed when the last clone is dropped.
#[derive(Clone)]
pub struct Caller(Arc<Account>);

struct Account {
    arrival: Arrival,
    tenant: Tenant,
    span: Span,
    tally: Mutex<Tally>,
    binding: OnceLock<Binding>,
}

#[derive(Default)]
struct Tally {
    model: Option<&'static str>,
    /// Set once a choice has ended: whether all that have ended ran to their end.
    complete: Option<bool>,
    error: Option<ApiError>,
    tokens: Tokens,
}

#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl FromRequestParts<Arc<Cluster>> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Cluster>) -> Result<Self, Infallible> {
        let arrival = parts.extensions.remove().unwrap_or_else(|| Arrival::new(&parts.headers));
        let parent = parts.headers.get("traceparent").and_then(|header| header.to_str().ok());
        let span = request_span("gateway", &arrival.id, parent.unwrap_or_default());
        let tenant = parts.extensions.remove().unwrap_or_default();
        Ok(Self(Arc::new(Account { arrival, tenant, span, tally: Mutex::default(), binding: OnceLock::new() })))
    }
}

impl Caller {
    pub fn span(&self) -> &Span {
        &self.0.span
    }

    pub fn tenant(&self) -> &str {
        &self.0.tenant.0
    }

    /// The model metadata that its choices share. The first choice to ask gives the digest to start with.
    pub fn binding(&self, digest: &str) -> Binding {
        self.0.binding.get_or_init(|| Binding::new(digest)).clone()
    }

    pub fn reply_id(&self) -> String {
        self.0.arrival.unique.clone()
    }

    pub fn arrived(&self) -> Instant {
        self.0.arrival.time
    }

    pub fn origin(&self) -> Origin {
        Origin { request_id: self.0.arrival.id.clone(), traceparent: traceparent(self.span()) }
    }

    pub fn chose_model(&self, name: &str) {
        self.tally().model = Some(metric::model(name));
    }

    pub fn fail(&self, error: &ApiError) {
        self.tally().error.get_or_insert_with(|| error.clone());
    }

    pub fn end_choice(&self, tokens: Tokens, complete: bool) {
        let mut tally = self.tally();
        *tally.complete.get_or_insert(true) &= complete;
        tally.tokens.prompt += tokens.prompt;
        tally.tokens.cached += tokens.cached;
        tally.tokens.generated += tokens.generated;
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.0.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let Tally { model, complete, error, tokens } = self.tally.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (status, code) = error.as_ref().map(ApiError::kind).unzip();
        let outcome = match status {
            None if *complete == Some(true) => "ok",
            None => "cancelled",
            Some(StatusCode::TOO_MANY_REQUESTS) => "overloaded",
            Some(StatusCode::SERVICE_UNAVAILABLE) => "unavailable",
            Some(status) if status.is_client_error() => "invalid",
            Some(_) => "failed",
        };
        metrics::counter!(metric::REQUESTS, "model" => model.unwrap_or_default(), "outcome" => outcome).increment(1);
        let span = &self.span;
        tracing::record_all!(
            span,
            model = *model,
            outcome = outcome,
            prompt_tokens = tokens.prompt as i64,
            cached_tokens = tokens.cached as i64,
            generated_tokens = tokens.generated as i64
        );
        let milliseconds = self.arrival.time.elapsed().as_millis() as u64;
        match error.as_ref().filter(|error| error.kind().0.is_server_error()) {
            Some(error) => {
                mark_failed(span, &error.to_string());
                tracing::warn!(parent: span, milliseconds, code, "the request failed: {error}");
            }
            // A complaint about the request may quote it, so only its code is logged.
            None => tracing::info!(parent: span, milliseconds, code, "the request ended"),
        }
    }
}
