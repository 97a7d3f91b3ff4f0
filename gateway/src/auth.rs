//! The API key.

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

use crate::Config;

/// Whether the caller has the key, or none is needed.
pub fn is_authorized(config: &Config, headers: &HeaderMap) -> bool {
    const SCHEME: &[u8] = b"Bearer ";
    let Some(key) = &config.api_key else { return true };
    let parts = headers.get(AUTHORIZATION).and_then(|header| header.as_bytes().split_at_checked(SCHEME.len()));
    parts.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(SCHEME) && token.trim_ascii().ct_eq(key.as_bytes()).into()
    })
}
