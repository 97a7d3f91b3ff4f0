//! Keeps web pages from other sites away.
//!
//! A page can have a browser send a request to any address, and the browser then names the page in `Origin`. A page
//! can also have its own name resolve to this server (DNS rebinding), and that name then shows in `Host`.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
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
use crate::error::{ApiError, Result};

const ANY: &str = "*";
/// No stranger can register a name under these.
const PRIVATE_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

/// Marks a request whose connection came in on a loopback address.
#[derive(Clone, Copy)]
pub struct OnLoopback;

/// `SCHEME://HOST[:PORT]`, or `*` for any.
#[derive(Debug, Clone)]
pub struct AllowedOrigin(String);

/// A name, `*.DOMAIN` for every name under it, or `*` for any.
#[derive(Debug, Clone)]
pub struct AllowedHost(String);

impl FromStr for AllowedOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let origin = match text.split_once("://") {
            None if text == ANY => ANY,
            // Browsers leave out a port that is the scheme's own.
            Some(("http", place)) if host_of(place).is_some() => text.trim_end_matches(":80"),
            Some(("https", place)) if host_of(place).is_some() => text.trim_end_matches(":443"),
            Some((scheme, place)) if is_name(scheme) && host_of(place).is_some() => &text,
            _ => return Err("give an origin with no path, such as https://chat.example.com, or *"),
        };
        Ok(Self(origin.into()))
    }
}

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches('.').to_ascii_lowercase();
        let fits = text == ANY || is_name(text.strip_prefix("*.").unwrap_or(&text));
        fits.then_some(Self(text)).ok_or("give a name with no port, such as llm.example.com or *.example.com, or *")
    }
}

impl AllowedHost {
    fn covers(&self, host: &str) -> bool {
        self.0.strip_prefix(ANY).map_or(self.0 == host, |finish| host.ends_with(finish))
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// The name or address in `HOST[:PORT]`, in lower case.
fn host_of(place: &str) -> Option<String> {
    let host = place.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(place, |(host, _)| host);
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok().then(|| address.to_ascii_lowercase()),
        None => is_name(host).then(|| host.trim_end_matches('.').to_ascii_lowercase()),
    }
}

fn is_own_host(place: &str, allowed: &[AllowedHost]) -> bool {
    host_of(place).is_some_and(|host| {
        let private = host.rsplit_once('.').is_none_or(|(_, domain)| PRIVATE_DOMAINS.contains(&domain));
        private || host.parse::<IpAddr>().is_ok() || allowed.iter().any(|allowed| allowed.covers(&host))
    })
}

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
    if !config.allow_origins.iter().any(|allowed| allowed.0 == ANY || allowed.0.eq_ignore_ascii_case(&origin)) {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn only_names_that_no_stranger_can_have_are_own() {
        let allowed = ["LLM.example.com.", "*.example.org"].map(|host| host.parse().unwrap());
        let own = "localhost LOCALHOST.:1 127.0.0.1:1919 [::1]:1919 192.0.2.7 box a.localhost host.docker.internal \
            llm.example.com:443 a.b.example.org";
        let foreign = "example.com localhost.example.com 127.0.0.1.example.com localhost@example.com example.org \
            example.com@localhost notexample.org a.llm.example.com example.com/localhost example.notlocal : é";
        for (hosts, expected) in [(own, true), (foreign, false)] {
            hosts.split(' ').for_each(|host| assert_eq!(is_own_host(host, &allowed), expected, "{host}"));
        }
        assert!(is_own_host("example.com", &[ANY.parse().unwrap()]));
        proptest!(seeded(), |(start in r"(localhost|127\.0\.0\.1|\[::1\]|[.@/#%*é-]|local){0,4}", port in "(:80)?")| {
            let host = format!("{start}.example.net{port}");
            prop_assert!(!is_own_host(&host, &allowed));
        });
    }

    #[test]
    fn flags_are_written_as_browsers_write_them() {
        let origin = |text: &str| text.parse().ok().map(|AllowedOrigin(origin)| origin);
        assert_eq!(origin("HTTPS://Chat.example.com:443/").unwrap(), "https://chat.example.com");
        for text in ["*", "http://[::1]:8080", "http://a:443", "tauri://localhost"] {
            assert_eq!(origin(text).unwrap(), text);
        }
        for text in ["", "null", "example.com", "https://", "https://example.com/chat", "https://*.example.com"] {
            assert_eq!(origin(text), None, "{text}");
        }
        for text in ["", "example.com:80", "http://example.com", "*example.com", "a.*"] {
            assert!(text.parse::<AllowedHost>().is_err(), "{text}");
        }
    }
}
