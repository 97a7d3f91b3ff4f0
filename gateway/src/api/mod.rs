//! The protocols. Each translates its body to one `Request`, and the chunks of a `Reply` back. None imports another.

mod anthropic;
mod common;
mod embeddings;
mod loading;
mod markdown;
mod models;
mod openai;
mod responses;
#[cfg(test)]
mod tests;
mod tokenize;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;

pub use self::common::quota::{MAX_UPLOAD_BYTES, Quota};
use crate::cluster::Cluster;
use crate::error::ApiError;

pub fn routes() -> Router<Arc<Cluster>> {
    openai::routes()
        .merge(responses::routes())
        .merge(anthropic::routes())
        .merge(models::routes())
        .merge(embeddings::routes())
        .merge(loading::routes())
        .merge(markdown::routes())
        .merge(tokenize::routes())
}

/// Middleware that gives Anthropic's clients their own shape of error, whichever handler or guard inside it failed.
pub async fn shape_errors(request: Request, next: Next) -> Response {
    let anthropic = anthropic::is_spoken(request.uri().path(), request.headers());
    let mut response = next.run(request).await;
    if anthropic && let Some(error) = response.extensions().get::<ApiError>() {
        *response.body_mut() = anthropic::error_body(error).to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    response
}
