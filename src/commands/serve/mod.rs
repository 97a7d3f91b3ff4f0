//! `spillway serve`: every role as a child process, on one machine.

mod banner;

use std::{convert::Infallible, net::TcpListener, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::FutureExt;

use crate::{
    args,
    common::{credentials, monitoring, net::bind},
    os,
    supervisor::{
        Supervisor, Timeouts,
        loader::{Catalog, Loader, LocalCluster},
        local_cluster::{start_gateway, start_scheduler},
    },
};

/// The variables of flags that the gateway is told for each model instead.
const PER_MODEL: [&str; 2] = ["SPILLWAY_SERVED_MODEL_NAME", "SPILLWAY_MAX_OUTPUT_TOKENS"];

pub async fn run(mut args: args::Serve, flags: args::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let catalog = Catalog::new(std::mem::take(&mut args.offer.settings))?;
    let http = bind(&args.api.host, args.api.port)?;
    let drain = args.drain.timeout_or(Timeouts::default().drain);
    let drain = drain + Duration::from_secs(args.api.access.drain_delay.min(u32::MAX.into()));
    let timeouts = Timeouts { drain, freeze: Duration::from_secs(args.freeze_timeout.into()) };
    let mut supervisor = Supervisor::new(flags, timeouts)?;
    supervisor.withheld = &PER_MODEL;
    args.security.cluster_token = Some(supervisor.token.clone());
    let mut loader = None;
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = start(&args, catalog, (http, timeouts), &mut supervisor, &mut loader) => Err(error),
    };
    if let Some(loader) = loader {
        loader.hand_over(&mut supervisor).await;
    }
    supervisor.stop().await;
    outcome
}

/// Leaves the loader in `started`, for its workers to be stopped.
async fn start(
    args: &args::Serve,
    catalog: Catalog,
    (http, timeouts): (TcpListener, Timeouts),
    supervisor: &mut Supervisor,
    started: &mut Option<Arc<Loader>>,
) -> Result<Infallible> {
    let (address, security) = (http.local_addr()?, credentials::read(&args.security)?);
    let grpc = bind(args::LOOPBACK, 0)?;
    let mut flags = vec![("loader", grpc.local_addr()?.to_string().into())];
    if let Some(free) = monitoring::bind(&args.api.host, &args.monitor)? {
        flags.push(("metrics-port", free.local_addr()?.port().to_string().into()));
    }
    let scheduler = start_scheduler(catalog.first_workers(), supervisor)?;
    start_gateway(&scheduler, http, flags, supervisor)?;

    let channel = security.channel(&scheduler)?;
    let cluster = LocalCluster { scheduler, channel: channel.clone(), token: supervisor.token.clone(), timeouts };
    let loader = started.insert(Loader::new(catalog, cluster, args));
    // The gateway's first offer has the library in it.
    loader.rescan().await;
    let announce = async {
        loader.start().await?;
        let has_key = args.api.access.keys().next().is_some();
        let banner = banner::follow(channel, address, loader.offer.subscribe(), has_key);
        tokio::try_join!(banner, loader.prepare_others().map(Ok)).map(|(never, ())| never)
    };
    tokio::select! {
        ended = loader.serve(grpc, &security) => ended,
        ended = announce => ended,
    }
}
