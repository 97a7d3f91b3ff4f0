//! OpenAI's chat, completions and models routes.

mod parse;
mod render;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderValue;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::parse::{Api, Shape};
use self::render::Renderer;
use crate::cluster::{Cluster, Served};
use crate::error::{ApiError, Result};
use crate::fields::read_body;
use crate::offload::offload;
use crate::reply::{Part, Reply};
use crate::request::Job;

/// Work up to these sizes takes well under a millisecond, and is done in place.
const SMALL_BODY_BYTES: usize = 1024;
const SMALL_PART_TOKENS: usize = 32;

/// Bounds the requests that wait to be tokenized.
static PREPARING: Semaphore = Semaphore::const_new(1024);

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/v1/chat/completions", post(|State(cluster), body| complete(cluster, Api::Chat, body)))
        .route("/v1/completions", post(|State(cluster), body| complete(cluster, Api::Completions, body)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
}

async fn complete(cluster: Arc<Cluster>, api: Api, body: Body) -> Result<Response> {
    let (job, shape) = prepare(&cluster, api, read_body(body).await?).await?;
    let renderer = Arc::new(Renderer::new(shape, job.model.clone()));
    let mut reply = Reply::start(cluster, job).await?;
    if shape.stream {
        return Ok(stream_reply(reply, renderer));
    }
    let (part, usage) = (reply.whole().await?, reply.usage());
    let json = offload(is_large(&part, shape), move || renderer.whole(&part, usage)).await?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

async fn prepare(cluster: &Cluster, api: Api, body: Vec<u8>) -> Result<(Job, Shape)> {
    let _place = PREPARING.try_acquire().map_err(|_| ApiError::QueueFull)?;
    let served = cluster.view().ready();
    let default_max_tokens = cluster.config.max_output_tokens;
    offload(body.len() > SMALL_BODY_BYTES, move || {
        let (request, shape) = parse::parse(api, &body)?;
        Ok((request.prepare(served?, default_max_tokens)?, shape))
    })
    .await?
}

fn is_large(part: &Part, shape: Shape) -> bool {
    shape.logprobs && part.echoed.len() + part.drawn.len() > SMALL_PART_TOKENS
}

/// The response owns the reply, so a client that hangs up cancels it.
fn stream_reply(reply: Reply, renderer: Arc<Renderer>) -> Response {
    let opening = renderer.opening();
    let chunks = stream::unfold(Some((reply, renderer)), async |state| {
        let (mut reply, renderer) = state?;
        Some(match next_chunk(&mut reply, &renderer).await {
            Ok(Some(chunk)) => (Some(chunk), Some((reply, renderer))),
            Ok(None) => (renderer.closing(reply.usage()), None),
            Err(error) => (Some(render::error(&error).to_string()), None),
        })
    });
    let data = stream::iter([opening]).chain(chunks).chain(stream::iter([Some("[DONE]".into())]));
    let events = data.flat_map(stream::iter).map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    // The header stops nginx from collecting the stream.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}

async fn next_chunk(reply: &mut Reply, renderer: &Arc<Renderer>) -> Result<Option<String>> {
    let shape = renderer.shape;
    while let Some(part) = reply.next().await? {
        if !part.text.is_empty() || part.finish.is_some() || shape.logprobs || shape.token_ids {
            let renderer = renderer.clone();
            return offload(is_large(&part, shape), move || Some(renderer.chunk(&part))).await;
        }
    }
    Ok(None)
}

async fn list_models(State(cluster): State<Arc<Cluster>>) -> Result<Json<Value>> {
    Ok(Json(json!({"object": "list", "data": [describe(&cluster.view().last_served()?)]})))
}

async fn show_model(
    State(cluster): State<Arc<Cluster>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let served = cluster.view().last_served()?;
    if !name.is_ok_and(|name| *name == served.model.name) {
        return Err(ApiError::UnknownModel { served: served.model.name.clone() });
    }
    Ok(Json(describe(&served)))
}

fn describe(Served { model, context }: &Served) -> Value {
    json!({"id": model.name, "object": "model", "created": model.created, "owned_by": "spillway", "max_model_len": context})
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.kind().0, Json(render::error(&self))).into_response();
        match self {
            Self::QueueFull => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1")),
            Self::Unauthorized => response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response
    }
}
