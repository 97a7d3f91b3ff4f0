//! The gRPC server around the core.

mod catalog;
mod client;
mod groups;
mod metadata;
mod overview;
mod registry;
mod request;
mod service;
mod state;

use std::{io, net::TcpListener, time::Duration};

use spillway_proto::{
    self as proto, scheduler_server::SchedulerServer, supervision_server::SupervisionServer,
    worker_link_server::WorkerLinkServer,
};
use spillway_telemetry::{Monitor, Readiness, metric};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::Config;
use service::Service;

/// How often waits are checked, and counters that change with every step are published.
const TICK: Duration = Duration::from_millis(250);
/// How often a draining scheduler looks whether it has work left.
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long peers get to hang up after a shutdown.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the scheduler cannot listen: {0}")]
    Listen(#[from] io::Error),
    #[error("the scheduler's server failed: {0}")]
    Serve(#[from] tonic::transport::Error),
    #[error("gRPC reflection cannot start: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

/// Like [`run`], and tells the probes and the `spillway_leader` gauge that this is the scheduler that serves.
pub async fn run_as_leader(
    config: Config,
    listener: TcpListener,
    monitor: &Monitor,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    metrics::gauge!(metric::LEADER).set(1);
    monitor.report(Readiness::new(true, "ok"));
    let shutdown = async {
        shutdown.await;
        monitor.report(Readiness::new(false, "draining"));
    };
    run(config, listener, shutdown).await
}

/// Serves gateways and workers on `listener` until `shutdown` completes, and then drains.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    let (security, drain_timeout) = (config.security.clone(), config.drain_timeout);
    let incoming = security.incoming(listener)?;
    let service = Service::new(config);
    let (reporter, health) = tonic_health::server::health_reporter();
    report_health(&reporter, false).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let gateways = SchedulerServer::new(service.clone()).max_decoding_message_size(proto::MAX_MESSAGE_BYTES);
    let workers = WorkerLinkServer::new(service.clone()).max_decoding_message_size(proto::MAX_MESSAGE_BYTES);
    let closed = Notify::new();
    let server = proto::server()
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(security.guard(gateways))
        .add_service(security.guard(workers))
        .add_service(security.guard(SupervisionServer::new(service.clone())))
        .add_service(security.guard(spillway_telemetry::metrics_service()))
        .serve_with_incoming_shutdown(incoming, closed.notified());
    let stop = async {
        shutdown.await;
        // Workers attach to one scheduler at a time, so until this one closes there is no other for new requests.
        service.state().drain();
        let _ = timeout(drain_timeout, idle(&service)).await;
        service.state().close();
        closed.notify_one();
        sleep(GRACE).await;
    };
    tokio::select! {
        result = server => result?,
        () = tick_forever(&service) => {}
        () = publish(&service, &reporter) => {}
        () = stop => {}
    }
    Ok(())
}

async fn idle(service: &Service) {
    while !service.state().is_idle() {
        sleep(DRAIN_POLL).await;
    }
}

/// Gives the core its clock. Never returns.
async fn tick_forever(service: &Service) {
    loop {
        sleep(TICK).await;
        service.state().tick();
    }
}

/// Keeps the watchers, the gauges and grpc.health.v1 in step with the cluster. Never returns.
async fn publish(service: &Service, reporter: &HealthReporter) {
    let changed = service.state().changed.clone();
    let mut reported = false;
    loop {
        changed.notified().await;
        let (serves, pause) = service.state().publish();
        if std::mem::replace(&mut reported, serves) != serves {
            report_health(reporter, serves).await;
        }
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }
}

async fn report_health(reporter: &HealthReporter, serves: bool) {
    let status = if serves { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in ["", proto::scheduler_server::SERVICE_NAME] {
        reporter.set_service_status(name, status).await;
    }
}
