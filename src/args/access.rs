//! The flags that say who may use the HTTP API, and for how long.

use std::env;

use clap::{Args, builder::BoolishValueParser};
use spillway_gateway::{AllowedHost, AllowedOrigin, Config};

/// The variables that give other servers their keys. Whoever sets one believes the server to be closed.
const FOREIGN_KEY_VARIABLES: [&str; 8] = [
    "FREETOKEN_API_KEY",
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
    "LLAMA_ARG_API_KEY",
    "LLAMA_ARG_API_KEY_FILE",
    "SGLANG_API_KEY",
    "APHRODITE_API_KEY",
    "LOCALAI_API_KEY",
];

#[derive(Args)]
pub struct AccessFlags {
    /// A key that clients must send; any one of several will do
    #[arg(long, value_name = "KEY", value_delimiter = ',', value_parser = key)]
    pub api_key: Vec<String>,
    /// A file of such keys, one a line
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath, value_parser = key_file)]
    pub api_key_file: Option<Keys>,
    /// Whether it may serve with no --api-key [default: yes, but not in the images or beside another server's key]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub allow_anonymous: Option<bool>,
    /// Let all API keys share cached prefixes. Callers can then tell what others have sent
    #[arg(long)]
    pub share_prefix_cache: bool,
    /// Another site whose pages may call the API, such as https://chat.example.com, or * for any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<AllowedOrigin>,
    /// A public name by which the server may be called, such as llm.example.com or *.example.com, or * for any
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow_host: Vec<AllowedHost>,
    /// A host that images may be fetched from by URL, such as example.com or *.example.com [default: none]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allowed_media_domains: Vec<AllowedHost>,
    /// How long a client may idle, take over a request's head or body, or leave a reply unread
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86400))]
    #[arg(default_value_t = Config::default().client_timeout.as_secs())]
    pub client_timeout: u64,
    /// How long after SIGTERM readiness fails while new requests are still served
    #[arg(long, default_value_t = 0, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(..=3600))]
    pub drain_delay: u64,
}

#[derive(Clone)]
pub struct Keys(Vec<String>);

impl AccessFlags {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.api_key.iter().chain(self.api_key_file.iter().flat_map(|Keys(keys)| keys))
    }

    /// Refuses to serve with no key where one seems to be wanted.
    pub fn check_key(&self) -> Result<(), String> {
        const REMEDY: &str = "set SPILLWAY_API_KEY (`openssl rand -hex 32` makes one), or SPILLWAY_ALLOW_ANONYMOUS=true \
                              to serve anyone who can reach it";
        if self.keys().next().is_some() || self.allow_anonymous == Some(true) {
            return Ok(());
        }
        let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
        match FOREIGN_KEY_VARIABLES.into_iter().find(is_set) {
            Some(name) => Err(format!("{name} is another server's variable, so this one would have no key; {REMEDY}")),
            None if self.allow_anonymous == Some(false) => Err(format!("this server needs an API key; {REMEDY}")),
            None => Ok(()),
        }
    }
}

/// Blank lines and those that start with `#` are skipped.
fn key_file(path: &str) -> Result<Keys, String> {
    let text = super::values::text_file(path.as_ref())?;
    let keys = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    Some(Keys(keys.map(String::from).collect())).filter(|Keys(keys)| !keys.is_empty()).ok_or("it holds no key".into())
}

/// A secret made from a file may have a BOM and a line break. Only a blank one is refused, as clap repeats what it
/// refuses.
fn key(text: &str) -> Result<String, &'static str> {
    let key = text.trim_start_matches('\u{feff}').trim();
    if key.is_empty() { Err("a key must not be empty, here or in SPILLWAY_API_KEY") } else { Ok(key.into()) }
}
