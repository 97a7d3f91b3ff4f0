//! Starts a gateway, a scheduler and a worker for each device, for `serve`, `chat` and `bench`.

use std::net::TcpListener;

use anyhow::Result;
use spillway_proto::Security;
use spillway_telemetry::Role;
use spillway_worker::DeviceSpec;

use super::{
    Supervisor,
    workers::{WorkerLauncher, WorkerSpec},
};
use crate::{args, common::net::bind};

/// What it takes for others to follow a server's state.
#[derive(Clone, Copy)]
pub struct Monitoring<'a> {
    pub security: &'a Security,
    pub metrics_port: Option<u16>,
}

/// Starts every role, and returns the scheduler's address and the model's name.
pub async fn launch(
    model: &args::ModelFlags,
    devices: &[DeviceSpec],
    (engine, split): (&args::EngineFlags, &args::SplitFlags),
    http: TcpListener,
    monitoring: Option<Monitoring<'_>>,
    supervisor: &mut Supervisor,
) -> Result<(String, String)> {
    let grpc = bind(args::LOOPBACK, 0)?;
    let scheduler = grpc.local_addr()?.to_string();
    let ids: Vec<_> = (0..devices.len()).map(|index| format!("worker-{index}")).collect();
    let places = split.places(devices.len(), &args::StageFlags::default(), None, "").map_err(anyhow::Error::msg)?;
    let (mut specs, mut siblings) = (Vec::new(), format!("scheduler={scheduler}"));
    for ((id, &device), place) in ids.iter().zip(devices).zip(places) {
        let listener = bind(args::LOOPBACK, 0)?;
        siblings += &format!(",{id}={}", listener.local_addr()?);
        specs.push(WorkerSpec { id: id.clone(), device, place, listener });
    }
    let mut gateway = vec![("scheduler", scheduler.clone().into()), ("siblings", siblings.into())];
    let metrics_port = monitoring.and_then(|monitoring| monitoring.metrics_port);
    gateway.extend(metrics_port.map(|port| ("metrics-port", port.to_string().into())));

    // These two need no model, and answer the probes while it downloads.
    supervisor.start("scheduler", Role::Scheduler, &[("expected-workers", ids.join(",").into())], grpc)?;
    supervisor.start("gateway", Role::Gateway, &gateway, http)?;
    let channel = monitoring.map(|monitoring| monitoring.security.channel(&scheduler)).transpose()?;
    let launcher = WorkerLauncher { specs, split, engine, has_neighbours: false };
    let name =
        launcher.start(model, (&scheduler, channel), supervisor, &[("advertise-host", args::LOOPBACK.into())]).await?;
    Ok((scheduler, name))
}
