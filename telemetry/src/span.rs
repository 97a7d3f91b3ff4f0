//! The span that each role opens for a request.

use std::collections::HashMap;

use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{Status, TraceContextExt},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{
    Span,
    field::{Empty, display},
};
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

/// A span that lasts until its last clone is dropped. `name` is the role's, and a `parent` that is no W3C traceparent
/// starts a new trace. Lines logged in the span, or with `parent: &span`, carry the request's id.
///
/// [`Span::record`] can set `model`, `outcome`, `worker`, `attempt`, `prompt_tokens`, `cached_tokens` and
/// `generated_tokens`, once each. Give numbers as `i64`, since OTLP would get unsigned ones as text.
pub fn request_span(name: &str, request_id: &str, parent: &str) -> Span {
    // At this level no `--log-level` turns the span off.
    let span = tracing::error_span!(
        parent: None,
        "request",
        otel.name = name,
        otel.kind = "server",
        request_id,
        trace_id = Empty,
        model = Empty,
        outcome = Empty,
        worker = Empty,
        attempt = Empty,
        prompt_tokens = Empty,
        cached_tokens = Empty,
        generated_tokens = Empty,
    );
    if !parent.is_empty() {
        let headers = HashMap::from([(HEADER.to_owned(), parent.to_owned())]);
        // This fails only where traces are off.
        let _ = span.set_parent(TraceContextPropagator::new().extract_with_context(&Context::new(), &headers));
    }
    let context = span.context();
    if context.has_active_span() {
        span.record("trace_id", display(context.span().span_context().trace_id()));
    }
    span
}

/// What makes `span` the parent of another role's. Empty where traces are off.
pub fn traceparent(span: &Span) -> String {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(HEADER).unwrap_or_default()
}

/// Shows the span as an error. `why` must hold nothing of the prompt.
pub fn mark_failed(span: &Span, why: &str) {
    span.set_status(Status::error(why.to_owned()));
}
