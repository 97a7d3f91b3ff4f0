//! What the operator may set.

mod allowed;

use std::time::Duration;

pub use self::allowed::{AllowedHost, AllowedOrigin, is_own_host};
use crate::chat::Parsers;

/// Settings of one gateway. Build it with `..Config::default()`, since fields will be added.
#[derive(Clone)]
pub struct Config {
    /// The scheduler's address, as `host:port` or `http://host:port`. It need not be up yet.
    pub scheduler: String,
    /// The address of the supervisor's `Loader` service, which only `spillway serve` has.
    pub loader: Option<String>,
    /// What the gateway shows the scheduler.
    pub security: spillway_proto::Security,
    /// Answers `/metrics`, and is kept told whether the gateway is ready.
    pub monitor: spillway_telemetry::Monitor,
    /// If there are any, every route but the probes and the console's files asks for one of them.
    pub api_keys: Vec<String>,
    /// Other sites whose pages may call the gateway.
    pub allow_origins: Vec<AllowedOrigin>,
    /// Public names by which the gateway may be called.
    pub allow_hosts: Vec<AllowedHost>,
    /// The hosts that images may be fetched from.
    pub allowed_media_domains: Vec<AllowedHost>,
    /// How long a client may idle, take over a request's head or body, or leave a reply unread.
    pub client_timeout: Duration,
    /// How long readiness fails before the listener closes, so that a load balancer can stop sending requests.
    pub drain_delay: Duration,
    /// How long running requests then get to finish.
    pub drain_timeout: Duration,
    /// The name that clients use for the default model, in place of the one in its metadata.
    pub served_model_name: Option<String>,
    /// The model that answers requests which name none, or a hosted one. Without it, that is the one served longest.
    pub default_model: Option<String>,
    /// All API keys share cached prefixes. A `cache_salt` still sets a request apart.
    pub share_prefix_cache: bool,
    /// The output limit of requests that give none. Without it they may fill the context.
    pub max_output_tokens: Option<u32>,
    /// Requests that give no temperature take the likeliest token, and the model's sampling defaults are not used.
    /// Its banned tokens and stop strings still hold.
    pub greedy_by_default: bool,
    /// How long requests wait for a lost scheduler before they fail.
    pub resubmit_deadline: Duration,
    /// How long a stream may be silent before it sends a keep-alive.
    pub stream_keep_alive: Duration,
    /// How reasoning and tool calls are told from the text of a reply.
    pub parsers: Parsers,
}

impl Config {
    /// As long as someone at a terminal will wait for running requests.
    pub const QUICK_DRAIN: Duration = Duration::from_secs(3);
}

impl Default for Config {
    fn default() -> Self {
        Self {
            scheduler: "127.0.0.1:1920".into(),
            loader: None,
            security: Default::default(),
            monitor: Default::default(),
            api_keys: Vec::new(),
            allow_origins: Vec::new(),
            allow_hosts: Vec::new(),
            allowed_media_domains: Vec::new(),
            // Above the 60 to 90 seconds for which proxies keep an idle connection, so that they are the ones to close it.
            client_timeout: Duration::from_secs(100),
            drain_delay: Duration::ZERO,
            // Within the 30 seconds that Kubernetes gives a pod by default.
            drain_timeout: Duration::from_secs(25),
            served_model_name: None,
            default_model: None,
            share_prefix_cache: false,
            max_output_tokens: None,
            greedy_by_default: false,
            resubmit_deadline: Duration::from_secs(30),
            stream_keep_alive: Duration::from_secs(10),
            parsers: Parsers::default(),
        }
    }
}
