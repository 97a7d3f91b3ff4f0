//! Says whether the worker is ready, through `grpc.health.v1` and the monitor's probes.

use std::{io, net::TcpListener};

use spillway_proto::{Health, ROLLOUT, Security, WorkerStatus};
use spillway_telemetry::{Monitor, Readiness};
use tokio::sync::watch;
use tonic_health::ServingStatus;

use crate::pipeline;
use crate::scheduler_link::SchedulerView;
use crate::status::Status;

/// Also gives the worker's metrics, and a stage's link, to callers who have the credentials.
pub async fn answer(
    listener: TcpListener,
    security: &Security,
    monitor: &Monitor,
    status: &Status,
    mut view: watch::Receiver<SchedulerView>,
    stage_link: Option<pipeline::Service>,
) -> io::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let mut statuses = status.watch();
    let follow = async {
        loop {
            let (readiness, rollout_allowed) = {
                let (now, view) = (statuses.borrow_and_update(), view.borrow_and_update());
                let lacks_first_stage = view.lacks_first_stage && now.health() == Health::Loading;
                let differs = view.refusal.is_none() && now.stage.as_ref().is_some_and(|stage| stage.differs);
                (readiness(&now, &view), (lacks_first_stage || differs) && !now.draining)
            };
            let ready = readiness.ready;
            monitor.allow_rollout(rollout_allowed);
            monitor.report(readiness);
            for (name, passes) in [("", ready), (ROLLOUT, ready || rollout_allowed)] {
                let serving = if passes { ServingStatus::Serving } else { ServingStatus::NotServing };
                reporter.set_service_status(name, serving).await;
            }
            tokio::select! {
                Ok(()) = statuses.changed() => {}
                Ok(()) = view.changed() => {}
                else => return Ok(()),
            }
        }
    };
    let metrics = security.guard(spillway_telemetry::metrics_service());
    let server = spillway_proto::server().add_service(health).add_service(metrics);
    let server = server.add_optional_service(stage_link.map(|service| security.guard(service)));
    tokio::select! {
        biased;
        result = follow => result,
        result = server.serve_with_incoming(security.incoming(listener)?) => result.map_err(io::Error::other),
    }
}

fn readiness(status: &WorkerStatus, view: &SchedulerView) -> Readiness {
    let (health, reason, remedy) = match view {
        _ if status.draining => return Readiness::new(false, "draining"),
        SchedulerView { refusal: Some(refusal), .. } => {
            (Health::Unavailable, refusal.reason(), refusal.remedy().into())
        }
        SchedulerView { group_error: Some(it), .. } if status.health() == Health::Loading => {
            (Health::Unavailable, it.reason.clone(), it.remedy.clone())
        }
        _ => (status.health(), status.reason.clone(), status.remedy.clone()),
    };
    Readiness { ready: health.serves(), status: health.label(), reason, remedy }
}
