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
    let (mut front, mut back) = (Supervisor::new(flags.clone())?, Supervisor::new(flags)?);
    let outcome = tokio::select! {
        () = stop => Ok(()),
        Err(error) = start(&args, http, &mut front, &mut back) => Err(error),
    };
    // The gateway goes first, so that the requests which it lets finish still have a worker.
    front.stop().await;
    back.stop().await;
    outcome
}

async fn start(
    args: &cli::Serve,
    http: TcpListener,
    front: &mut Supervisor,
    back: &mut Supervisor,
) -> Result<Infallible> {
    let grpc = bind(cli::LOOPBACK, 0)?;
    let (address, scheduler) = (http.local_addr()?, grpc.local_addr()?.to_string());
    let ids: Vec<_> = (0..args.device.len()).map(|index| format!("worker-{index}")).collect();

    // These two need no model, and answer the probes while it downloads.
    back.start("scheduler", "scheduler", &[("expected-workers", ids.join(",").into())], grpc)?;
    front.start("gateway", "gateway", &[("scheduler", scheduler.clone().into())], http)?;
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
        back.start(id, "worker", &flags, bind(cli::LOOPBACK, 0)?)?;
    }
    announce::follow(&scheduler, address, &model.name, args.api.api_key.is_some()).await
}
