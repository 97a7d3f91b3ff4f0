//! `spillway serve`: every role as a child process, on one machine.

mod announce;
mod supervisor;

use std::{convert::Infallible, ffi::OsString, net::TcpListener};

use anyhow::Result;

use crate::{cli, model, os, roles::bind};
use supervisor::Supervisor;

pub async fn run(args: cli::Serve, flags: cli::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let http = bind(&args.api.host, args.api.port)?;
    let mut supervisor = Supervisor::new(flags)?;
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = start(&args, http, &mut supervisor) => Err(error),
    };
    // The gateway goes first, so that the requests which it lets finish still have a worker.
    supervisor.stop(&["gateway", "worker", "scheduler"]).await;
    outcome
}

async fn start(args: &cli::Serve, http: TcpListener, supervisor: &mut Supervisor) -> Result<Infallible> {
    let grpc = bind(cli::LOOPBACK, 0)?;
    let (address, scheduler) = (http.local_addr()?, grpc.local_addr()?.to_string());
    let ids: Vec<_> = (0..args.device.len()).map(|index| format!("worker-{index}")).collect();

    // These two need no model, and answer the probes while it downloads.
    supervisor.start("scheduler", "scheduler", &[("expected-workers", ids.join(",").into())], grpc)?;
    supervisor.start("gateway", "gateway", &[("scheduler", scheduler.clone().into())], http)?;
    let model = model::find(&args.model).await?;
    if !address.ip().is_loopback() && args.api.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use this server; --api-key would prevent that");
    }
    for (id, device) in ids.iter().zip(&args.device) {
        let flags: [(_, OsString); _] = [
            ("worker-id", id.into()),
            ("device", device.to_string().into()),
            ("scheduler", scheduler.clone().into()),
            ("model", model.path.clone().into()),
            ("served-model-name", model.name.clone().into()),
        ];
        supervisor.start(id, "worker", &flags, bind(cli::LOOPBACK, 0)?)?;
    }
    announce::follow(&scheduler, address, &model.name, args.api.api_key.is_some()).await
}
