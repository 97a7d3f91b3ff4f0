//! `spillway worker` with several devices: a child process for each, behind one `--metrics-port`.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use spillway_proto::ROLLOUT;
use spillway_telemetry::{Monitor, Readiness, Sibling};
use tokio::time::{sleep, timeout};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{
    Patience, Supervisor,
    crew::{Crew, Hand},
};
use crate::{cli, credentials, monitoring, os, roles};

const CHECK_PERIOD: Duration = Duration::from_millis(250);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(args: cli::Worker, flags: cli::Environment) -> Result<()> {
    let stop = os::stop_signal()?;
    let security = credentials::to_dial(&args.security, &args.scheduler)?;
    let hands = hire(&args)?;
    let mut siblings = Vec::new();
    for Hand { id, place, listener, .. } in &hands {
        if place.is_some() {
            credentials::to_be_stage(&security, listener.local_addr()?)?;
        }
        let channel = security.channel(&super::reachable(listener.local_addr()?).to_string())?;
        siblings.push(Sibling { name: id.replace(['"', '\\'], "_"), is_worker: true, channel });
    }
    let monitor = Monitor::with_siblings(siblings.clone());
    monitoring::serve(&monitor, &args.host, &args.monitor)?;

    let drain = args.drain.timeout_or(roles::WORKER_DRAIN);
    let mut more = vec![("drain-timeout", drain.as_secs().to_string().into())];
    if args.stage.pipeline_stage.is_none() && args.stage.advertise_host.is_none() {
        // Every group is whole on this machine.
        more.push(("advertise-host", super::reachable(hands[0].listener.local_addr()?).ip().to_string().into()));
    }
    let mut supervisor = Supervisor::with_credentials(flags, Patience { drain, ..Patience::default() })?;
    let crew = Crew { hands, split: &args.split, engine: &args.engine, has_neighbours: true };
    let work = async {
        let scheduler = (args.scheduler.as_str(), Some(security.channel(&args.scheduler)?));
        crew.start(&args.model, scheduler, &mut supervisor, &more).await?;
        anyhow::Ok(follow(&monitor, &siblings).await)
    };
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = work => Err(error),
    };
    monitor.excuse(false);
    monitor.report(Readiness::new(false, "draining"));
    super::stop(supervisor).await;
    outcome
}

fn hire(args: &cli::Worker) -> Result<Vec<Hand>> {
    let port = |index: usize| u16::try_from(if args.port == 0 { 0 } else { usize::from(args.port) + index });
    let listeners = (0..args.device.len())
        .map(|index| roles::bind(&args.host, port(index).context("--port leaves no port for each --device")?));
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    let name = args.worker_id.clone().map_or_else(|| roles::default_id(&listeners[0]), Ok)?;
    let places = args.split.places(listeners.len(), &args.stage, args.worker_id.as_deref(), &format!("{name}-"));
    let hands = args.device.iter().zip(places.map_err(anyhow::Error::msg)?).zip(listeners).enumerate();
    let hand = |(index, ((&device, place), listener))| Hand { id: format!("{name}-{index}"), device, place, listener };
    Ok(hands.map(hand).collect())
}

/// The command is ready while all its workers are.
async fn follow(monitor: &Monitor, workers: &[Sibling]) -> Infallible {
    loop {
        let unready = failing(workers, "").await;
        monitor.excuse(!unready.is_empty() && failing(workers, ROLLOUT).await.is_empty());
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
