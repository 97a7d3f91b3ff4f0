//! Anthropic's Messages API.

pub mod parse;
mod tools;
mod write;

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::post;
use axum::{Extension, Router};
use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};

use self::write::Message;
use crate::api::common::count_tokens::count;
use crate::api::common::handler::generate_route;
use crate::cluster::{Cluster, ListedModel};
use crate::error::ApiError;

pub fn routes() -> Router<Arc<Cluster>> {
    let count = |State(cluster), Extension(tenant), body| count(cluster, tenant, body, parse::conversation, json!({}));
    Router::new()
        .route("/v1/messages", generate_route::<Message>(parse::request))
        .route("/v1/messages/count_tokens", post(count))
}

/// Both vendors have `/v1/models`, where only this header tells their clients apart.
pub fn is_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

/// Whether the caller expects errors in Anthropic's shape.
pub fn is_spoken(path: &str, headers: &HeaderMap) -> bool {
    let others = ["/v1/chat/", "/v1/completions", "/v1/responses"];
    path.starts_with("/v1/messages") || is_client(headers) && !others.iter().any(|other| path.starts_with(other))
}

pub fn list_models(models: &[ListedModel]) -> Value {
    let name = |model: Option<&ListedModel>| model.map(|model| model.name.clone());
    let data: Value = models.iter().map(describe).collect();
    json!({"data": data, "has_more": false, "first_id": name(models.first()), "last_id": name(models.last())})
}

pub fn describe(ListedModel { name, created, context }: &ListedModel) -> Value {
    let created = DateTime::from_timestamp(*created, 0).unwrap_or_default();
    json!({
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": created.to_rfc3339_opts(SecondsFormat::Secs, true),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    })
}

pub fn error_body(error: &ApiError) -> Value {
    let (status, code) = error.kind();
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Claude Code knows these very words, and reads from the numbers how much to compact.
    let message = match error {
        ApiError::PromptTooLong { tokens, context, .. } => {
            format!("prompt is too long: {tokens} tokens > {} maximum", context.saturating_sub(1))
        }
        ApiError::ContextLengthExceeded(why) => format!("prompt is too long: {why}"),
        _ => error.to_string(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message, "param": error.param(), "code": code}})
}
