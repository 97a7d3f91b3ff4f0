//! API keys.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use sha2::digest::Output;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};

use crate::cluster::Tenant;
use crate::error::{ApiError, Result};

/// Digests are compared, so that the time taken tells neither a key's length nor which one matched.
pub struct Keys(Vec<Output<Sha256>>);

impl Keys {
    /// The whole list counts as a key too, so that a client can be given the server's own `SPILLWAY_API_KEY`.
    pub fn new(keys: &[String]) -> Self {
        let list = (keys.len() > 1).then(|| keys.join(","));
        Self(keys.iter().chain(&list).map(|key| digest(key.as_bytes())).collect())
    }

    /// Who the caller is, if it has a key or none is needed. Either header will do, as Anthropic's clients may send
    /// both.
    pub fn admit(&self, headers: &HeaderMap) -> Option<Tenant> {
        const SCHEME: &[u8] = b"Bearer ";
        if self.0.is_empty() {
            return Some(Tenant::default());
        }
        let parts = headers.get(AUTHORIZATION).and_then(|header| header.as_bytes().split_at_checked(SCHEME.len()));
        let bearer = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(SCHEME)).map(|(_, token)| token);
        let (mut found, mut tenant) = (Choice::from(0), 0);
        for shown in bearer.into_iter().chain(headers.get("x-api-key").map(|header| header.as_bytes())) {
            let shown = digest(shown.trim_ascii());
            let known = self.0.iter().fold(Choice::from(0), |known, key| known | key.ct_eq(&shown));
            tenant.conditional_assign(&u64::from_be_bytes(std::array::from_fn(|index| shown[index])), known);
            found |= known;
        }
        bool::from(found).then(|| Tenant(format!("{tenant:016x}")))
    }
}

fn digest(key: &[u8]) -> Output<Sha256> {
    Sha256::new_with_prefix("spillway api key:").chain_update(key).finalize()
}

pub async fn require_key(State(keys): State<Arc<Keys>>, mut request: Request, next: Next) -> Result<Response> {
    let tenant = keys.admit(request.headers()).ok_or(ApiError::Unauthorized)?;
    request.extensions_mut().insert(tenant);
    Ok(next.run(request).await)
}
