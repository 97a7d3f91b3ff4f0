//! The worker that `serve` starts for an embedding model or a reranker.

use anyhow::Result;
use spillway_telemetry::Role;

use crate::{
    args,
    commands::role::listen,
    common::{credentials, monitoring},
    os,
};

pub async fn run(args: args::Worker) -> Result<()> {
    let stop = os::stop_signal()?;
    let listener = listen(&args.host, args.port, &args.child)?;
    let security = credentials::for_server(&args.security, listener.local_addr()?)?;
    monitoring::start(Role::Worker, &args.host, &args.monitor, Vec::new())?;
    let threads = args.engine.moe_cpu_threads.filter(|&threads| threads > 0).map(usize::from);
    // It is told to stop only once the gateway has no request for it.
    tokio::select! {
        ended = spillway_encoder::run(args.model.model.into(), threads, listener, &security) => ended,
        () = stop => Ok(()),
    }
}
