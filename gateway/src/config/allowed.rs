//! The allowlists of `--allow-origin` and `--allow-host`.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

const ANY: &str = "*";
/// No stranger can register a name under these.
const PRIVATE_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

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

impl AllowedOrigin {
    pub(crate) fn covers(&self, origin: &str) -> bool {
        self.0 == ANY || self.0.eq_ignore_ascii_case(origin)
    }
}

impl AllowedHost {
    pub(crate) fn covers(&self, host: &str) -> bool {
        self.0.strip_prefix(ANY).map_or(self.0 == host, |suffix| host.ends_with(suffix))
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

/// Whether `HOST[:PORT]` is an address, a private name or an allowed one.
pub fn is_own_host(place: &str, allowed: &[AllowedHost]) -> bool {
    host_of(place).is_some_and(|host| {
        let private = host.rsplit_once('.').is_none_or(|(_, domain)| PRIVATE_DOMAINS.contains(&domain));
        private || host.parse::<IpAddr>().is_ok() || allowed.iter().any(|allowed| allowed.covers(&host))
    })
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
