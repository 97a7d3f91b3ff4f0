//! OpenAI's Chat Completions and Completions APIs.

mod conversation;
pub mod parse;
mod write;

use std::sync::Arc;

use axum::Router;
use serde_json::{Value, json};

pub use self::conversation::conversation;
use self::write::Completion;
use crate::api::common::handler::generate_route;
use crate::cluster::{Cluster, ListedModel};

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/v1/chat/completions", generate_route::<Completion>(parse::chat))
        .route("/v1/completions", generate_route::<Completion>(parse::completion))
}

pub fn list_models(models: &[ListedModel]) -> Value {
    json!({"object": "list", "data": models.iter().map(describe).collect::<Value>()})
}

pub fn describe(ListedModel { name, created, context }: &ListedModel) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "spillway", "max_model_len": context})
}
