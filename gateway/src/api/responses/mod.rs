//! OpenAI's Responses API, without its stored state.

mod item;
pub mod parse;
mod tools;
mod write;

use std::sync::Arc;

use axum::extract::State;
use axum::routing::post;
use axum::{Extension, Router};
use serde_json::json;

use self::write::Response;
use crate::api::common::count_tokens::count;
use crate::api::common::fields::Fields;
use crate::api::common::handler::generate_route;
use crate::cluster::Cluster;

/// Some clients send back nothing of a reasoning item but its `encrypted_content`. Ours is the text, after this prefix.
const REASONING_PREFIX: &str = "spillway:";

pub fn routes() -> Router<Arc<Cluster>> {
    let parse = |fields: &mut Fields| Ok(parse::conversation(fields)?.0);
    let count = move |State(cluster), Extension(tenant), body| {
        count(cluster, tenant, body, parse, json!({"object": "response.input_tokens"}))
    };
    Router::new()
        .route("/v1/responses", generate_route::<Response>(parse::request))
        .route("/v1/responses/input_tokens", post(count))
}
