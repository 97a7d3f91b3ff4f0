//! `spillway worker`: the role that runs the model, or some of its layers, on one device.

mod encoder;
mod multi_device;
mod stage;

use std::{net::TcpListener, time::Duration};

use anyhow::Result;
use spillway_telemetry::{Role, metric};

use super::role::{announce, drain_timeout, listen};
use crate::{
    args,
    common::{credentials, download_status, model, monitoring},
    os,
    supervisor::restart,
};

/// The default of a lone worker's `--drain-timeout`.
const WORKER_DRAIN: Duration = Duration::from_secs(20);

pub async fn run(args: args::Worker, flags: args::Environment) -> Result<()> {
    if args.encoder {
        return encoder::run(args).await;
    }
    if args.device.len() > 1 { multi_device::run(args, flags).await } else { run_one(args).await }
}

fn default_id(listener: &TcpListener) -> Result<String> {
    Ok(format!("{}:{}", gethostname::gethostname().to_string_lossy(), listener.local_addr()?.port()))
}

async fn run_one(args: args::Worker) -> Result<()> {
    if !args.cpus.is_empty() {
        os::set_cpu_affinity(&args.cpus);
    }
    os::survive_file_size_limit();
    let signal = os::stop_signal()?;
    let mut stop = Box::pin(async {
        signal.await;
        restart::disable();
    });
    let security = credentials::for_client(&args.security, &args.scheduler)?;
    // The port is part of the default id, and a worker that starts over must come back as the same one.
    let listener = listen(&args.host, if args.port == 0 { restart::kept_port() } else { args.port }, &args.child)?;
    restart::keep_port(listener.local_addr()?.port());
    let monitor = monitoring::start(Role::Worker, &args.host, &args.monitor, Vec::new())?;
    metrics::gauge!(metric::WORKER_HEALTH, "health" => "loading").set(1);
    let (id, device) = (args.worker_id.clone().map_or_else(|| default_id(&listener), Ok)?, args.device[0]);
    let stage = stage::config(&args, &security, listener.local_addr()?).await?;
    let place = stage.as_ref().map(|stage| (stage.group.clone(), stage.index));
    let status = download_status::placeholder(&id, device, place.as_ref(), args.split.stages());
    let waiting = vec![(security.channel(&args.scheduler)?, status)];
    let found = tokio::select! {
        found = model::find(&args.model, waiting) => found,
        () = &mut stop => return Ok(()),
    };
    let model = match args.model.served_model_name.clone().filter(|_| args.child.supervised && found.is_err()) {
        // The supervisor has found the model. Its files have gone since, so the worker stays up and says which.
        Some(name) => spillway_hub::Model { path: args.model.model.clone().into(), name },
        None => found?,
    };
    announce("worker", &listener, &args.child)?;
    let config = spillway_worker::Config {
        scheduler: args.scheduler,
        security,
        monitor,
        drain_timeout: drain_timeout(&args.drain, &args.child, WORKER_DRAIN),
        id,
        stage,
        shares_weights: args.split.shares(1, true),
        watch: restart::watch(&args.engine, restart::WORKER_TIMEOUT)?,
        ..model::worker_config(model, device, args.engine)
    };
    Ok(spillway_worker::run(config, listener, stop).await?)
}
