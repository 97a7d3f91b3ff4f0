//! `spillway serve`: every role as a child process, on one machine.

mod announce;
pub mod pulse;
mod supervisor;

use std::{convert::Infallible, ffi::OsString, net::TcpListener, time::Duration};

use anyhow::Result;
use spillway_kernels::survey::usable_cores;
use spillway_proto::{Security, WorkerStatus};
use spillway_worker::DeviceSpec;

use crate::{cli, credentials, model, monitoring, os, roles::bind};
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
    let (scheduler, name) = launch(&args.model, &args.device, &args.engine, http, watched, supervisor).await?;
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
    engine: &cli::EngineFlags,
    http: TcpListener,
    watched: Option<Watched<'_>>,
    supervisor: &mut Supervisor,
) -> Result<(String, String)> {
    let grpc = bind(cli::LOOPBACK, 0)?;
    let scheduler = grpc.local_addr()?.to_string();
    let ids: Vec<_> = (0..devices.len()).map(|index| format!("worker-{index}")).collect();
    let (mut listeners, mut siblings) = (Vec::new(), format!("scheduler={scheduler}"));
    for id in &ids {
        let listener = bind(cli::LOOPBACK, 0)?;
        siblings += &format!(",{id}={}", listener.local_addr()?);
        listeners.push(listener);
    }
    let mut gateway = vec![("scheduler", scheduler.clone().into()), ("siblings", siblings.into())];
    let metrics_port = watched.and_then(|watched| watched.metrics_port);
    gateway.extend(metrics_port.map(|port| ("metrics-port", port.to_string().into())));

    // These two need no model, and answer the probes while it downloads.
    supervisor.start("scheduler", "scheduler", &[("expected-workers", ids.join(",").into())], grpc)?;
    supervisor.start("gateway", "gateway", &gateway, http)?;
    let channel = watched.map(|watched| watched.security.channel(&scheduler)).transpose()?;
    let waiting = ids.iter().zip(devices).filter_map(|(id, device)| {
        Some((channel.clone()?, WorkerStatus { id: id.clone(), device: device.to_string(), ..Default::default() }))
    });
    let model = model::find(model, waiting.collect()).await?;
    for ((id, device), listener) in ids.iter().zip(devices).zip(listeners) {
        let mut flags: Vec<(_, OsString)> = vec![
            ("worker-id", id.into()),
            ("device", device.to_string().into()),
            ("scheduler", scheduler.clone().into()),
            ("model", model.path.clone().into()),
            ("served-model-name", model.name.clone().into()),
        ];
        if devices.len() > 1 && engine.moe_cpu_threads.unwrap_or(0) == 0 {
            flags.push(("moe-cpu-threads", thread_share(*device, usable_cores(), devices.len()).to_string().into()));
        }
        supervisor.start(id, "worker", &flags, listener)?;
    }
    Ok((scheduler, model.name))
}

/// Workers that each took every core would fight over them. One with a GPU also needs a core to drive it.
fn thread_share(device: DeviceSpec, cores: usize, workers: usize) -> usize {
    (cores / workers).saturating_sub(usize::from(device != DeviceSpec::Cpu)).max(1)
}
