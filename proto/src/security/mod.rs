//! Who may call a role over gRPC: the holders of a shared token, of a certificate, or of both.

mod accept;
mod dial;
mod refusal;
mod tls;

use std::{fmt, str::FromStr};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
};

pub use dial::{SecureChannel, is_loopback};
pub use refusal::{Refusal, refusal};
pub use tls::{TlsError, TlsFiles};

const HEADER: &str = "authorization";
const TOKEN_CHARS: std::ops::RangeInclusive<usize> = 16..=1024;

/// What a role shows when it calls, and asks of its callers. The default is nothing.
#[derive(Debug, Clone, Default)]
pub struct Security {
    pub token: Option<ClusterToken>,
    pub tls: Option<TlsFiles>,
}

impl Security {
    pub fn is_open(&self) -> bool {
        self.token.is_none() && self.tls.is_none()
    }

    /// Keeps `service` for callers who have the credentials. Serve it on [`Self::incoming`].
    pub fn guard<S>(&self, service: S) -> InterceptedService<S, Guard> {
        InterceptedService::new(service, Guard(self.clone()))
    }
}

/// A secret that no `Debug` or error shows.
#[derive(Clone)]
pub struct ClusterToken(AsciiMetadataValue);

impl FromStr for ClusterToken {
    type Err = String;

    /// A BOM and space around the token are dropped, as a secret made from a file often has them.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let fits = TOKEN_CHARS.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
        let mut header: AsciiMetadataValue = format!("Bearer {text}").parse().ok().filter(|_| fits).ok_or(format!(
            "must be {} to {} ASCII characters with no spaces, such as `openssl rand -hex 32` prints",
            TOKEN_CHARS.start(),
            TOKEN_CHARS.end()
        ))?;
        header.set_sensitive(true);
        Ok(Self(header))
    }
}

impl ClusterToken {
    /// The text of a token that nobody can guess.
    pub fn generate() -> std::io::Result<String> {
        let mut bytes = [0; 32];
        tls::provider().secure_random.fill(&mut bytes).map_err(|_| std::io::Error::other("no random numbers"))?;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Digests are compared, so that the time taken does not even tell the token's length.
    fn matches(&self, shown: &AsciiMetadataValue) -> bool {
        Sha256::digest(self.0.as_bytes()).ct_eq(&Sha256::digest(shown.as_bytes())).into()
    }
}

impl fmt::Debug for ClusterToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ClusterToken(..)")
    }
}

#[derive(Clone)]
pub struct Guard(Security);

impl Guard {
    fn fault(&self, call: &Request<()>) -> Option<Refusal> {
        if self.0.tls.is_some() && !call.extensions().get().is_some_and(|peer: &accept::Peer| peer.certified) {
            return Some(Refusal::NoCertificate);
        }
        let token = self.0.token.as_ref()?;
        match call.metadata().get(HEADER) {
            Some(shown) => (!token.matches(shown)).then_some(Refusal::WrongToken),
            None => Some(Refusal::NoToken),
        }
    }
}

impl Interceptor for Guard {
    fn call(&mut self, call: Request<()>) -> Result<Request<()>, Status> {
        let Some(fault) = self.fault(&call) else { return Ok(call) };
        if let Some(peer) = call.extensions().get::<accept::Peer>() {
            accept::report(peer.address, &fault.reason_of("this role"));
        }
        Err(fault.unauthenticated())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_checked_and_never_shown() {
        let text = ClusterToken::generate().unwrap();
        assert_ne!(text, ClusterToken::generate().unwrap());
        let security = Security { token: Some(format!("\u{feff}{text}\r\n").parse().unwrap()), tls: None };
        assert!(!format!("{security:?}").contains(&text));
        let fault = |header: Option<String>| {
            let mut call = Request::new(());
            header.map(|header| call.metadata_mut().insert(HEADER, header.parse().unwrap()));
            Guard(security.clone()).fault(&call)
        };
        assert_eq!(fault(Some(format!("Bearer {text}"))), None);
        assert_eq!(fault(None), Some(Refusal::NoToken));
        for wrong in [format!("Bearer {text}0"), format!("Bearer {}", &text[1..]), text.clone(), String::new()] {
            assert_eq!(fault(Some(wrong)), Some(Refusal::WrongToken));
        }
        for bad in ["", "hunter2", "sixteen letters and more", "ééééééééééééééééé", &"x".repeat(1025)]
        {
            assert!(bad.parse::<ClusterToken>().unwrap_err().starts_with("must be 16 to 1024"));
        }
    }
}
