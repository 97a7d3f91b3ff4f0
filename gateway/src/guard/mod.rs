//! What stands between a connection and a route. `docs/security.md` gives the rules.

mod keys;
mod site;
mod upload;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

pub use self::keys::{Keys, Tenant, require_key};
pub use self::site::{AllowedHost, AllowedOrigin, OnLoopback, require_own_site};
pub use self::upload::receive_body;
use crate::cluster::Cluster;

/// OpenAI's clients read the first, and Anthropic's the second.
const ID_HEADERS: [&str; 2] = ["x-request-id", "request-id"];
const MAX_ID_BYTES: usize = 128;

/// A request's id, and when its head was read.
#[derive(Clone)]
pub struct Arrival {
    pub id: String,
    /// Unlike a client's id, this is never repeated. Ids that the gateway makes end in it.
    pub unique: String,
    pub time: Instant,
}

impl Arrival {
    /// The id of a client or a proxy is kept if it is plain enough for a log.
    pub fn new(headers: &HeaderMap) -> Self {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        let given = headers.get(ID_HEADERS[0]).and_then(|id| id.to_str().ok());
        let given = given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(plain));
        let unique = format!("{:032x}", fastrand::u128(..));
        Self { id: given.map_or_else(|| format!("req_{unique}"), String::from), unique, time: Instant::now() }
    }
}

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
