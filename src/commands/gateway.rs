//! `spillway gateway`: the role that speaks HTTP.

use std::time::Duration;

use anyhow::Result;
use spillway_telemetry::Role;

use super::role::{announce, drain_timeout, listen};
use crate::{
    args,
    common::{credentials, monitoring},
    os,
};

pub async fn run(args: args::Gateway) -> Result<()> {
    let (stop, interrupt) = (os::stop_signal()?, os::interrupt_signal()?);
    os::allow_many_files();
    let security = credentials::for_client(&args.security, &args.scheduler)?;
    let listener = listen(&args.api.host, args.api.port, &args.child)?;
    let monitor =
        monitoring::start(Role::Gateway, &args.api.host, &args.monitor, monitoring::siblings(&args, &security)?)?;
    announce("gateway", &listener, &args.child)?;
    let (defaults, access) = (spillway_gateway::Config::default(), args.api.access);
    let config = spillway_gateway::Config {
        scheduler: args.scheduler,
        loader: args.loader.filter(|_| args.child.supervised),
        security,
        monitor,
        api_keys: access.keys().cloned().collect(),
        allow_origins: access.allow_origin,
        allow_hosts: access.allow_host,
        allowed_media_domains: access.allowed_media_domains,
        client_timeout: Duration::from_secs(access.client_timeout),
        drain_delay: Duration::from_secs(access.drain_delay),
        drain_timeout: drain_timeout(&args.drain, &args.child, defaults.drain_timeout),
        served_model_name: args.served_model_name,
        default_model: args.default_model,
        share_prefix_cache: access.share_prefix_cache,
        max_output_tokens: args.api.max_output_tokens,
        greedy_by_default: args.api.sampling_defaults == args::DefaultsSource::None,
        parsers: spillway_gateway::Parsers {
            reasoning: args.api.reasoning_parser,
            tool_calls: args.api.tool_call_parser,
        },
        stream_keep_alive: Duration::from_secs(args.api.stream_keep_alive),
        ..defaults
    };
    Ok(spillway_gateway::run_interruptibly(config, listener, stop, interrupt).await?)
}
