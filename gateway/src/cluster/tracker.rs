//! Per-request observability: who sent a request, and its metrics, span and line in the log.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use metrics::{Counter, Gauge, Histogram};
use spillway_proto::Origin;
use spillway_telemetry::{mark_failed, metric, request_span, traceparent};
use tracing::Span;

use super::pin::ModelPin;
use super::{Cluster, Lease};
use crate::error::ApiError;

const MAX_ID_BYTES: usize = 128;

/// Stands for a key without giving it away, and is the same on every gateway. Empty where no key is needed.
#[derive(Clone, Default)]
pub struct Tenant(pub String);

/// A request's id, and when its head was read.
#[derive(Clone)]
pub struct Arrival {
    pub id: String,
    /// Unlike a client's id, this is never repeated. Ids that the gateway makes end in it.
    pub unique: String,
    pub time: Instant,
}

impl Arrival {
    /// The id of a client or a proxy is kept if it is plain enough for a log.
    pub fn new(headers: &HeaderMap) -> Self {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        let given = headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let given = given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(plain));
        let unique = format!("{:032x}", fastrand::u128(..));
        Self { id: given.map_or_else(|| format!("req_{unique}"), String::from), unique, time: Instant::now() }
    }
}

/// The series that have no labels, looked up once.
pub struct Metrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub resubmissions: Counter,
    pub active: Gauge,
}

impl Metrics {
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

/// One HTTP request, however many choices it has. It is reported when the last clone is dropped.
#[derive(Clone)]
pub struct RequestTracker(Arc<Record>);

struct Record {
    arrival: Arrival,
    tenant: Tenant,
    span: Span,
    stats: Mutex<Stats>,
    pin: OnceLock<ModelPin>,
    lease: OnceLock<Lease>,
}

#[derive(Default)]
struct Stats {
    model: Option<&'static str>,
    /// Set once a choice has ended: whether all that have ended ran to their end.
    complete: Option<bool>,
    error: Option<ApiError>,
    tokens: TokenCounts,
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl FromRequestParts<Arc<Cluster>> for RequestTracker {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Cluster>) -> Result<Self, Infallible> {
        let arrival = parts.extensions.remove().unwrap_or_else(|| Arrival::new(&parts.headers));
        let parent = parts.headers.get("traceparent").and_then(|header| header.to_str().ok());
        let span = request_span("gateway", &arrival.id, parent.unwrap_or_default());
        let tenant = parts.extensions.remove().unwrap_or_default();
        Ok(Self(Arc::new(Record {
            arrival,
            tenant,
            span,
            stats: Mutex::default(),
            pin: OnceLock::new(),
            lease: OnceLock::new(),
        })))
    }
}

impl RequestTracker {
    pub fn span(&self) -> &Span {
        &self.0.span
    }

    pub fn tenant(&self) -> &str {
        &self.0.tenant.0
    }

    /// The model metadata that its choices share. The first choice to ask gives the digest to start with.
    pub fn pin(&self, digest: &str) -> ModelPin {
        self.0.pin.get_or_init(|| ModelPin::new(digest)).clone()
    }

    /// Keeps its model loaded until it ends.
    pub fn hold(&self, lease: Option<Lease>) {
        if let Some(lease) = lease {
            self.0.lease.get_or_init(|| lease);
        }
    }

    pub fn has_lease(&self) -> bool {
        self.0.lease.get().is_some()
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
        self.stats().model = Some(metric::model(name));
    }

    pub fn fail(&self, error: &ApiError) {
        self.stats().error.get_or_insert_with(|| error.clone());
    }

    pub fn end_choice(&self, tokens: TokenCounts, complete: bool) {
        let mut stats = self.stats();
        *stats.complete.get_or_insert(true) &= complete;
        stats.tokens.prompt += tokens.prompt;
        stats.tokens.cached += tokens.cached;
        stats.tokens.generated += tokens.generated;
    }

    pub fn end_encoding(&self, prompt: usize) {
        self.end_choice(TokenCounts { prompt, ..TokenCounts::default() }, true);
    }

    fn stats(&self) -> MutexGuard<'_, Stats> {
        self.0.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Stats { model, complete, error, tokens } = self.stats.get_mut().unwrap_or_else(PoisonError::into_inner);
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
