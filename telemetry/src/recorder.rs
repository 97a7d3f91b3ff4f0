//! This process's metrics.

use std::{io, sync::OnceLock, time::Duration};

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use spillway_proto::{
    ScrapeReply, ScrapeRequest,
    metrics_server::{Metrics, MetricsServer},
};
use tonic::{Request, Response, Status};

use crate::{
    Role,
    metric::{self, FAMILIES, Kind},
};

/// A histogram keeps each sample until it is sorted into the buckets, which must not wait for a scrape.
const UPKEEP: Duration = Duration::from_secs(1);

static HANDLE: OnceLock<PrometheusHandle> = OnceLock::new();

/// Starts keeping metrics, with the role's at zero. Call it once, inside a Tokio runtime.
pub fn record_metrics(role: Role) -> io::Result<()> {
    let builder = FAMILIES.iter().try_fold(PrometheusBuilder::new(), |builder, family| match family.kind {
        Kind::Histogram(buckets) => builder.set_buckets_for_metric(Matcher::Full(family.name.into()), buckets),
        Kind::Counter | Kind::Gauge => Ok(builder),
    });
    let handle = builder.and_then(PrometheusBuilder::install_recorder).map_err(io::Error::other)?;
    let handle = HANDLE.get_or_init(|| handle);
    metric::declare(role);
    tokio::spawn(async {
        loop {
            tokio::time::sleep(UPKEEP).await;
            handle.run_upkeep();
        }
    });
    Ok(())
}

/// In Prometheus's text format.
pub(crate) fn render() -> String {
    HANDLE.get().map(PrometheusHandle::render).unwrap_or_default()
}

/// Gives this process's metrics to a gateway that has it as a [`crate::Sibling`].
pub fn metrics_service() -> MetricsServer<MetricsService> {
    MetricsServer::new(MetricsService)
}

pub struct MetricsService;

#[tonic::async_trait]
impl Metrics for MetricsService {
    async fn scrape(&self, _: Request<ScrapeRequest>) -> Result<Response<ScrapeReply>, Status> {
        Ok(Response::new(ScrapeReply { text: render() }))
    }
}
