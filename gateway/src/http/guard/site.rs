//! CORS and DNS-rebinding protection.
//!
//! A page can have a browser send a request to any address, and the browser then names the page in `Origin`. A page
//! can also have its own name resolve to this server (DNS rebinding), and that name then shows in `Host`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, VARY,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::cluster::Cluster;
use crate::config::is_own_host;
use crate::error::{ApiError, Result};

/// Marks a request whose connection came in on a loopback address.
#[derive(Clone, Copy)]
pub struct OnLoopback;

pub async fn require_own_site(State(cluster): State<Arc<Cluster>>, request: Request, next: Next) -> Result<Response> {
    let (config, headers) = (&cluster.config, request.headers());
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let (host, origin) = (text(HOST), text(ORIGIN));
    // Off loopback a server goes by names that it cannot know, so only a browser that needs no key is held to them.
    let local = request.extensions().get::<OnLoopback>().is_some();
    if let Some(host) = host.as_ref().filter(|_| local || origin.is_some() && config.api_keys.is_empty())
        && !is_own_host(host, &config.allow_hosts)
    {
        return Err(ApiError::ForeignHost(host.to_string()));
    }
    let same = |origin: &str| {
        origin.split_once("://").zip(host.as_ref()).is_some_and(|((_, place), host)| place.eq_ignore_ascii_case(host))
    };
    let Some(origin) = origin.filter(|origin| !same(origin)) else { return Ok(next.run(request).await) };
    if !config.allow_origins.iter().any(|allowed| allowed.covers(&origin)) {
        return Err(ApiError::ForeignOrigin(origin.into_owned()));
    }
    let origin = headers[ORIGIN].clone();
    let asks_first = request.method() == Method::OPTIONS && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if asks_first { permission(headers) } else { next.run(request).await };
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("x-request-id, request-id, retry-after"));
    headers.append(VARY, HeaderValue::from_static("origin"));
    Ok(response)
}

/// The answer to a browser's preflight, which never carries a key.
fn permission(asked: &HeaderMap) -> Response {
    let headers = [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (ACCESS_CONTROL_MAX_AGE, "600")];
    let wanted = asked.get(ACCESS_CONTROL_REQUEST_HEADERS).map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, headers, wanted, ()).into_response()
}
