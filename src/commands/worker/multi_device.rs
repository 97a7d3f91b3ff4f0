//! `spillway worker` with several devices: a child process for each, behind one `--metrics-port`.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use spillway_proto::ROLLOUT;
use spillway_telemetry::{Monitor, Readiness, Sibling};
use tokio::time::{sleep, timeout};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::{
    args,
    common::{credentials, monitoring, net},
    os,
    supervisor::{
        Supervisor, Timeouts,
        workers::{WorkerLauncher, WorkerSpec},
    },
};

const CHECK_PERIOD: Duration = Duration::from_millis(250);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(args: args::Worker, flags: args::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let security = credentials::for_client(&args.security, &args.scheduler)?;
    let specs = worker_specs(&args)?;
    let mut siblings = Vec::new();
    for WorkerSpec { id, place, listener, .. } in &specs {
        if place.is_some() {
            credentials::check_stage(&security, listener.local_addr()?)?;
        }
        let channel = security.channel(&net::reachable(listener.local_addr()?).to_string())?;
        siblings.push(Sibling { name: id.replace(['"', '\\'], "_"), is_worker: true, channel });
    }
    let monitor = Monitor::with_siblings(siblings.clone());
    monitoring::serve(&monitor, &args.host, &args.monitor)?;

    let drain = args.drain.timeout_or(super::WORKER_DRAIN);
    let mut more = vec![("drain-timeout", drain.as_secs().to_string().into())];
    if args.stage.pipeline_stage.is_none() && args.stage.advertise_host.is_none() {
        // Every group is whole on this machine.
        more.push(("advertise-host", net::reachable(specs[0].listener.local_addr()?).ip().to_string().into()));
    }
    let mut supervisor = Supervisor::with_credentials(flags, Timeouts { drain, ..Timeouts::default() })?;
    let launcher = WorkerLauncher { specs, split: &args.split, engine: &args.engine, has_neighbours: true };
    let work = async {
        let scheduler = (args.scheduler.as_str(), Some(security.channel(&args.scheduler)?));
        launcher.start(&args.model, scheduler, &mut supervisor, &more).await?;
        anyhow::Ok(follow(&monitor, &siblings).await)
    };
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = work => Err(error),
    };
    monitor.allow_rollout(false);
    monitor.report(Readiness::new(false, "draining"));
    supervisor.stop().await;
    outcome
}

fn worker_specs(args: &args::Worker) -> Result<Vec<WorkerSpec>> {
    let port = |index: usize| u16::try_from(if args.port == 0 { 0 } else { usize::from(args.port) + index });
    let listeners = (0..args.device.len())
        .map(|index| net::bind(&args.host, port(index).context("--port leaves no port for each --device")?));
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    let name = args.worker_id.clone().map_or_else(|| super::default_id(&listeners[0]), Ok)?;
    let places = args.split.places(listeners.len(), &args.stage, args.worker_id.as_deref(), &format!("{name}-"));
    let specs = args.device.iter().zip(places.map_err(anyhow::Error::msg)?).zip(listeners).enumerate();
    let spec =
        |(index, ((&device, place), listener))| WorkerSpec { id: format!("{name}-{index}"), device, place, listener };
    Ok(specs.map(spec).collect())
}

/// The command is ready while all its workers are.
async fn follow(monitor: &Monitor, workers: &[Sibling]) -> Infallible {
    loop {
        let unready = failing(workers, "").await;
        monitor.allow_rollout(!unready.is_empty() && failing(workers, ROLLOUT).await.is_empty());
        monitor.report(match unready.is_empty() {
            true => Readiness::new(true, "ok"),
            false => Readiness {
                reason: format!("not ready: {}", unready.join(", ")),
                remedy: "read the log, or a gateway's /health".into(),
                ..Readiness::new(false, "loading")
            },
        });
        sleep(CHECK_PERIOD).await;
    }
}

/// The workers that do not say that `service` is serving.
async fn failing<'a>(workers: &'a [Sibling], service: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for Sibling { name, channel, .. } in workers {
        let mut client = HealthClient::new(channel.clone());
        let reply = timeout(CHECK_TIMEOUT, client.check(HealthCheckRequest { service: service.into() })).await;
        if !matches!(reply, Ok(Ok(reply)) if reply.get_ref().status() == ServingStatus::Serving) {
            names.push(name.as_str());
        }
    }
    names
}
