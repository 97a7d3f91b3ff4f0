//! What stands between a connection and a route. `docs/security.md` gives the rules.

mod keys;
mod site;
mod upload;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::Response;

pub use self::keys::{Keys, require_key};
pub use self::site::{OnLoopback, require_own_site};
pub use self::upload::receive_body;
use crate::cluster::{Arrival, Cluster};

/// OpenAI's clients read the first, and Anthropic's the second.
const ID_HEADERS: [&str; 2] = ["x-request-id", "request-id"];

/// Gives every reply the request's id. While the gateway drains, it also tells clients to keep no connection, so that
/// none is closed under a request.
pub async fn label(State(cluster): State<Arc<Cluster>>, mut request: Request, next: Next) -> Response {
    let arrival = Arrival::new(request.headers());
    let id = HeaderValue::from_str(&arrival.id).expect("an id is plain");
    request.extensions_mut().insert(arrival);
    let mut response = next.run(request).await;
    for name in ID_HEADERS {
        response.headers_mut().insert(name, id.clone());
    }
    if cluster.is_draining() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
