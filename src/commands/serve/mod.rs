//! `spillway serve`: every role as a child process, on one machine.

mod banner;

use std::{convert::Infallible, net::TcpListener, time::Duration};

use anyhow::Result;

use crate::{
    args,
    common::{credentials, monitoring, net::bind},
    os,
    supervisor::{
        Supervisor, Timeouts,
        local_cluster::{Monitoring, launch},
    },
};

pub async fn run(mut args: args::Serve, flags: args::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let http = bind(&args.api.host, args.api.port)?;
    let drain = args.drain.timeout_or(Timeouts::default().drain);
    let drain = drain + Duration::from_secs(args.api.access.drain_delay.min(u32::MAX.into()));
    let freeze = Duration::from_secs(args.freeze_timeout.into());
    let mut supervisor = Supervisor::new(flags, Timeouts { drain, freeze })?;
    args.security.cluster_token = Some(supervisor.token.clone());
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = start(&args, http, &mut supervisor) => Err(error),
    };
    supervisor.stop().await;
    outcome
}

async fn start(args: &args::Serve, http: TcpListener, supervisor: &mut Supervisor) -> Result<Infallible> {
    let address = http.local_addr()?;
    let security = credentials::read(&args.security)?;
    let metrics_port = monitoring::bind(&args.api.host, &args.monitor)?.map(|free| free.local_addr()).transpose()?;
    let metrics_port = metrics_port.map(|address| address.port());
    let monitoring = Some(Monitoring { security: &security, metrics_port });
    let (scheduler, name) =
        launch(&args.model, &args.device, (&args.engine, &args.split), http, monitoring, supervisor).await?;
    banner::follow(security.channel(&scheduler)?, address, &name, !args.api.access.api_key.is_empty()).await
}
