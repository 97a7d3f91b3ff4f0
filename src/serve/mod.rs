//! `spillway serve`: every role as a child process, on one machine.

mod announce;
pub mod crew;
pub mod pulse;
mod supervisor;
pub mod workers;

use std::{
    convert::Infallible,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::Result;
use spillway_proto::Security;
use spillway_worker::DeviceSpec;

use crate::{cli, credentials, monitoring, os, roles::bind};
use crew::{Crew, Hand};
pub use supervisor::{Patience, Supervisor};

pub async fn run(mut args: cli::Serve, flags: cli::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let http = bind(&args.api.host, args.api.port)?;
    let drain = args.drain.timeout_or(Patience::default().drain);
    let drain = drain + Duration::from_secs(args.api.access.drain_delay.min(u32::MAX.into()));
    let freeze = Duration::from_secs(args.freeze_timeout.into());
    let mut supervisor = Supervisor::new(flags, Patience { drain, freeze })?;
    args.security.cluster_token = Some(supervisor.token.clone());
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = start(&args, http, &mut supervisor) => Err(error),
    };
    self::stop(supervisor).await;
    outcome
}

pub async fn stop(supervisor: Supervisor) {
    // The gateway goes first, so that the requests which it lets finish still have a worker.
    supervisor.stop(&["gateway", "worker", "scheduler"]).await;
}

async fn start(args: &cli::Serve, http: TcpListener, supervisor: &mut Supervisor) -> Result<Infallible> {
    let address = http.local_addr()?;
    let security = credentials::read(&args.security)?;
    let metrics_port = monitoring::bind(&args.api.host, &args.monitor)?.map(|free| free.local_addr()).transpose()?;
    let metrics_port = metrics_port.map(|address| address.port());
    let watched = Some(Watched { security: &security, metrics_port });
    let (scheduler, name) =
        launch(&args.model, &args.device, (&args.engine, &args.split), http, watched, supervisor).await?;
    announce::follow(security.channel(&scheduler)?, address, &name, !args.api.access.api_key.is_empty()).await
}

/// What it takes for others to follow a server's state.
#[derive(Clone, Copy)]
pub struct Watched<'a> {
    security: &'a Security,
    metrics_port: Option<u16>,
}

/// Starts every role, and returns the scheduler's address and the model's name.
pub async fn launch(
    model: &cli::ModelFlags,
    devices: &[DeviceSpec],
    (engine, split): (&cli::EngineFlags, &cli::SplitFlags),
    http: TcpListener,
    watched: Option<Watched<'_>>,
    supervisor: &mut Supervisor,
) -> Result<(String, String)> {
    let grpc = bind(cli::LOOPBACK, 0)?;
    let scheduler = grpc.local_addr()?.to_string();
    let ids: Vec<_> = (0..devices.len()).map(|index| format!("worker-{index}")).collect();
    let places = split.places(devices.len(), &cli::StageFlags::default(), None, "").map_err(anyhow::Error::msg)?;
    let (mut hands, mut siblings) = (Vec::new(), format!("scheduler={scheduler}"));
    for ((id, &device), place) in ids.iter().zip(devices).zip(places) {
        let listener = bind(cli::LOOPBACK, 0)?;
        siblings += &format!(",{id}={}", listener.local_addr()?);
        hands.push(Hand { id: id.clone(), device, place, listener });
    }
    let mut gateway = vec![("scheduler", scheduler.clone().into()), ("siblings", siblings.into())];
    let metrics_port = watched.and_then(|watched| watched.metrics_port);
    gateway.extend(metrics_port.map(|port| ("metrics-port", port.to_string().into())));

    // These two need no model, and answer the probes while it downloads.
    supervisor.start("scheduler", "scheduler", &[("expected-workers", ids.join(",").into())], grpc)?;
    supervisor.start("gateway", "gateway", &gateway, http)?;
    let channel = watched.map(|watched| watched.security.channel(&scheduler)).transpose()?;
    let crew = Crew { hands, split, engine, has_neighbours: false };
    let name =
        crew.start(model, (&scheduler, channel), supervisor, &[("advertise-host", cli::LOOPBACK.into())]).await?;
    Ok((scheduler, name))
}

/// Where this machine reaches a socket of its own.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
