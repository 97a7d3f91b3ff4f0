//! `/models/load` and `/models/unload`, which have the paths of llama.cpp's.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::common::fields::read_body;
use crate::cluster::Cluster;
use crate::error::{ApiError, Result};

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new().route("/models/load", post(load)).route("/models/unload", post(unload))
}

async fn load(State(cluster): State<Arc<Cluster>>, body: Body) -> Result<Json<Value>> {
    let name = model_of(body).await?;
    Ok(Json(json!({"loaded": cluster.load(name.as_deref()).await?})))
}

async fn unload(State(cluster): State<Arc<Cluster>>, body: Body) -> Result<Json<Value>> {
    let name = model_of(body).await?;
    Ok(Json(json!({"unloaded": cluster.unload(name.as_deref()).await?})))
}

/// A body that names no model unloads all of them, so any other field is refused: it may be `model` misspelt.
async fn model_of(body: Body) -> Result<Option<String>> {
    const MAX_BYTES: usize = 4096;
    let body = read_body(body).await?;
    if body.len() > MAX_BYTES {
        return Err(ApiError::BodyTooLarge { limit: MAX_BYTES });
    }
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let mistake = || ApiError::BadRequest(r#"the body must be {"model": NAME}, or {}"#.into());
    let Ok(Value::Object(mut fields)) = serde_json::from_slice(json) else { return Err(mistake()) };
    match (fields.remove("model"), fields.is_empty()) {
        (Some(Value::String(name)), true) => Ok(Some(name)),
        (None, true) => Ok(None),
        _ => Err(mistake()),
    }
}
