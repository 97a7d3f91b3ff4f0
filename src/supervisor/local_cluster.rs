//! Starts a gateway, a scheduler and a worker for each device, for `serve`, `chat` and `bench`.

use std::{ffi::OsString, net::TcpListener};

use anyhow::Result;
use spillway_proto::SecureChannel;
use spillway_telemetry::Role;
use spillway_worker::DeviceSpec;

use super::{
    Supervisor,
    workers::{WorkerLauncher, WorkerSpec},
};
use crate::{
    args,
    common::{
        download_status::{WaitingWorker, placeholder},
        net::bind,
    },
};

/// Starts every role for one model that stays loaded.
pub async fn launch(
    model: &args::ModelFlags,
    devices: &[DeviceSpec],
    (engine, split): (&args::EngineFlags, &args::SplitFlags),
    http: TcpListener,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let scheduler = start_scheduler(devices.len(), supervisor)?;
    start_gateway(&scheduler, http, Vec::new(), supervisor)?;
    let launcher = WorkerLauncher { specs: worker_specs(0, devices, split)?, split, engine, has_neighbours: false };
    launcher.start(model, (&scheduler, None), supervisor, &[("advertise-host", args::LOOPBACK.into())]).await
}

/// Returns its address. It expects this many workers.
pub fn start_scheduler(workers: usize, supervisor: &mut Supervisor) -> Result<String> {
    let grpc = bind(args::LOOPBACK, 0)?;
    let address = grpc.local_addr()?.to_string();
    let expected = Vec::from_iter((0..workers).map(|number| ("expected-workers", worker_id(number).into())));
    supervisor.start("scheduler", Role::Scheduler, &expected, grpc)?;
    Ok(address)
}

/// It needs no model, and answers the probes while one downloads.
pub fn start_gateway(
    scheduler: &str,
    http: TcpListener,
    mut flags: Vec<(&str, OsString)>,
    supervisor: &mut Supervisor,
) -> Result<()> {
    flags.extend([("scheduler", scheduler.into()), ("siblings", format!("scheduler={scheduler}").into())]);
    supervisor.start("gateway", Role::Gateway, &flags, http)
}

pub fn worker_id(number: usize) -> String {
    format!("worker-{number}")
}

/// One model's workers, numbered from `first`.
pub fn worker_specs(first: usize, devices: &[DeviceSpec], split: &args::SplitFlags) -> Result<Vec<WorkerSpec>> {
    let spec = |((&device, place), number)| {
        Ok(WorkerSpec { id: worker_id(number), device, place, listener: bind(args::LOOPBACK, 0)? })
    };
    devices.iter().zip(places(first, devices, split)?).zip(first..).map(spec).collect()
}

/// What the scheduler is to hear of the first model's workers until that has been downloaded.
pub fn placeholders(
    devices: &[DeviceSpec],
    split: &args::SplitFlags,
    scheduler: &SecureChannel,
) -> Result<Vec<WaitingWorker>> {
    let waiting = |(number, (&device, place)): (_, (_, Option<_>))| {
        (scheduler.clone(), placeholder(&worker_id(number), device, place.as_ref(), split.stages()))
    };
    Ok(devices.iter().zip(places(0, devices, split)?).enumerate().map(waiting).collect())
}

fn places(first: usize, devices: &[DeviceSpec], split: &args::SplitFlags) -> Result<Vec<Option<args::StagePosition>>> {
    let prefix = if first == 0 { String::new() } else { format!("{}-", worker_id(first)) };
    split.places(devices.len(), &args::StageFlags::default(), None, &prefix).map_err(anyhow::Error::msg)
}
