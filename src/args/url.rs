//! The `--url` of a running server.

use std::{fmt, net::SocketAddr, str::FromStr};

use tonic::transport::Uri;

/// A base URL, to which `/health` or `/v1/...` is appended.
#[derive(Debug, Clone, PartialEq)]
pub struct Url {
    pub is_tls: bool,
    /// `HOST:PORT`.
    pub authority: String,
    prefix: String,
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |uri: Uri| {
            let (is_tls, default_port) = match uri.scheme_str() {
                None | Some("http") => (false, 80),
                Some("https") => (true, 443),
                Some(_) => return None,
            };
            let host = uri.host().filter(|host| !host.is_empty())?;
            let authority = format!("{host}:{}", uri.port_u16().unwrap_or(default_port));
            let plain = [host, &authority].contains(&uri.authority()?.as_str()) && uri.query().is_none();
            let prefix = uri.path().trim_end_matches('/').trim_end_matches("/v1").to_owned();
            plain.then_some(Self { is_tls, authority, prefix })
        };
        text.parse()
            .ok()
            .and_then(parse)
            .ok_or("give http://HOST:PORT or https://HOST:PORT, such as http://127.0.0.1:1919")
    }
}

impl From<SocketAddr> for Url {
    fn from(address: SocketAddr) -> Self {
        Self { is_tls: false, authority: address.to_string(), prefix: String::new() }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let good = [
            ("host:1919", "http://host:1919"),
            ("http://[::1]:1/v1/", "http://[::1]:1"),
            ("http://host/llm/v1", "http://host:80/llm"),
            ("https://host/v1", "https://host:443"),
        ];
        for (text, url) in good {
            assert_eq!(text.parse::<Url>().unwrap().to_string(), url);
        }
        for text in ["", "/v1", "http://", "http://:1", "ftp://host", "host:65536", "http://me@host", "http://h/?a"] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }
}
