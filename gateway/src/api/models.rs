//! `/v1/models`, which answers in OpenAI's shape or in Anthropic's.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::Value;

use super::{anthropic, openai};
use crate::cluster::Cluster;
use crate::error::Result;

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new().route("/v1/models", get(list_models)).route("/v1/models/{*name}", get(show_model))
}

async fn list_models(State(cluster): State<Arc<Cluster>>, headers: HeaderMap) -> Result<Json<Value>> {
    cluster.await_offer().await;
    cluster.rescan().await;
    let models = cluster.view().models()?;
    Ok(Json(if anthropic::is_client(&headers) {
        anthropic::list_models(&models)
    } else {
        openai::list_models(&models)
    }))
}

async fn show_model(
    State(cluster): State<Arc<Cluster>>,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    // No model has a name that is not UTF-8, nor this one.
    let name = name.as_ref().map_or("\0", |name| name);
    cluster.look_for(Some(name)).await;
    let served = cluster.view().listed(name)?;
    Ok(Json(if anthropic::is_client(&headers) { anthropic::describe(&served) } else { openai::describe(&served) }))
}
