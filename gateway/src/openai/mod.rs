//! OpenAI's chat, completions and models routes.

mod conversation;
mod logprobs;
pub mod parse;
mod write;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

pub use self::conversation::{conversation, tool_choice};
pub use self::logprobs::{entries as logprob_entries, label};
pub use self::parse::token_ids;
use self::write::Completion;
use crate::anthropic;
use crate::cluster::{Cluster, Served};
use crate::error::{ApiError, Result};
use crate::exchange::answer;

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/v1/chat/completions", answer::<Completion>(parse::chat))
        .route("/v1/completions", answer::<Completion>(parse::completion))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
}

async fn list_models(State(cluster): State<Arc<Cluster>>, headers: HeaderMap) -> Result<Json<Value>> {
    let models = cluster.view().models()?;
    if anthropic::is_client(&headers) {
        return Ok(Json(anthropic::list_models(&models)));
    }
    Ok(Json(json!({"object": "list", "data": models.iter().map(describe).collect::<Value>()})))
}

async fn show_model(
    State(cluster): State<Arc<Cluster>>,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    // No model has a name that is not UTF-8, nor this one.
    let served = cluster.view().last_served(Some(name.as_ref().map_or("\0", |name| name)))?;
    Ok(Json(if anthropic::is_client(&headers) { anthropic::describe(&served) } else { describe(&served) }))
}

fn describe(Served { model, context }: &Served) -> Value {
    json!({"id": model.name, "object": "model", "created": model.created, "owned_by": "spillway", "max_model_len": context})
}

pub fn error_body(error: &ApiError) -> Value {
    let (status, code) = error.kind();
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.param(), "code": code}})
}
