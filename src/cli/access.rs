//! The flags that say who may use the HTTP API, and for how long.

use clap::Args;
use spillway_gateway::{AllowedHost, AllowedOrigin, Config};

#[derive(Args)]
pub struct AccessFlags {
    /// A key that clients must send; any one of several will do
    #[arg(long, value_name = "KEY", value_delimiter = ',', value_parser = key)]
    pub api_key: Vec<String>,
    /// Let all API keys share cached prefixes. Callers can then tell what others have sent
    #[arg(long)]
    pub share_prefix_cache: bool,
    /// Another site whose pages may call the API, such as https://chat.example.com, or * for any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<AllowedOrigin>,
    /// A public name by which the server may be called, such as llm.example.com or *.example.com, or * for any
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow_host: Vec<AllowedHost>,
    /// How long a client may idle, take over a request's head or body, or leave a reply unread
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86400))]
    #[arg(default_value_t = Config::default().client_timeout.as_secs())]
    pub client_timeout: u64,
    /// How long after SIGTERM readiness fails while new requests are still served
    #[arg(long, default_value_t = 0, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(..=3600))]
    pub drain_delay: u64,
}

/// A secret made from a file often ends in a line break. Only a blank one is refused, as clap repeats what it refuses.
fn key(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|key| !key.is_empty()).ok_or("it must not be empty")
}
