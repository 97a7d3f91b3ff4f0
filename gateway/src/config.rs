//! What the operator may set.

use std::time::Duration;

/// Settings of one gateway. Build it with `..Config::default()`, since fields will be added.
#[derive(Clone)]
pub struct Config {
    /// The scheduler's address, as `host:port` or `http://host:port`. It need not be up yet.
    pub scheduler: String,
    /// What the gateway shows the scheduler.
    pub security: spillway_proto::Security,
    /// Answers `/metrics`, and is kept told whether the gateway is ready.
    pub monitor: spillway_telemetry::Monitor,
    /// The bearer token that every route but the probes asks for.
    pub api_key: Option<String>,
    /// The name that clients use for the model, in place of the one on its card.
    pub served_model_name: Option<String>,
    /// The output limit of requests that give none. Without it they may fill the context.
    pub max_output_tokens: Option<u32>,
    /// How long running requests wait for a lost scheduler before they fail.
    pub resubmit_deadline: Duration,
    /// How long a stream may be silent before it sends a keep-alive.
    pub stream_keep_alive: Duration,
    /// How reasoning and tool calls are told from the text of a reply.
    pub parsers: crate::Parsers,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            scheduler: "127.0.0.1:1920".into(),
            security: Default::default(),
            monitor: Default::default(),
            api_key: None,
            served_model_name: None,
            max_output_tokens: None,
            resubmit_deadline: Duration::from_secs(30),
            stream_keep_alive: Duration::from_secs(10),
            parsers: crate::Parsers::default(),
        }
    }
}
