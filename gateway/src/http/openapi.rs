//! Serves the OpenAPI description of every route.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use crate::cluster::Cluster;

static DESCRIPTION: LazyLock<String> =
    LazyLock::new(|| include_str!("../../openapi.json").replacen("$VERSION", env!("CARGO_PKG_VERSION"), 1));

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new().route("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION.as_str())))
}
