//! The HTTP server and its routes.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::connection::Connections;
use super::{console, guard, openapi, probes};
use crate::api;
use crate::cluster::{Cluster, Phase};
use crate::config::Config;
use crate::error::ApiError;

/// How long a connection that was open when the listener closed has to send a request that is already on its way.
const IN_FLIGHT_GRACE: Duration = Duration::from_millis(250);
/// How long requests that are cut short have to tell their clients.
const ABORT_GRACE: Duration = Duration::from_millis(500);

/// Serves HTTP on `listener` until `shutdown` resolves, and then drains. The scheduler may start later, and may come
/// and go.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()>) -> io::Result<()> {
    run_interruptibly(config, listener, shutdown, std::future::pending()).await
}

/// As [`run`]. Once `interrupt` resolves, the gateway stops within [`Config::QUICK_DRAIN`], whatever its settings.
pub async fn run_interruptibly(
    config: Config,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
    interrupt: impl Future<Output = ()>,
) -> io::Result<()> {
    let address = config.scheduler.clone();
    let cluster = Arc::new(Cluster::new(config).map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is no scheduler address: {error}"))
    })?);
    probes::report_to_monitor(&cluster);
    let own = listener.local_addr()?;
    if !own.ip().to_canonical().is_loopback() && cluster.config.api_keys.is_empty() {
        tracing::warn!("anyone who can reach {own} can use this server; --api-key would prevent that");
    }
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::select! {
        () = serve(&cluster, listener, shutdown, interrupt.shared()) => Ok(()),
        never = cluster.follow() => never,
        never = cluster.switch_models() => never,
    }
}

async fn serve(
    cluster: &Arc<Cluster>,
    listener: tokio::net::TcpListener,
    shutdown: impl Future<Output = ()>,
    interrupt: impl Future<Output = ()> + Clone,
) {
    let connections = Connections::new(cluster.clone(), router(cluster.clone()));
    let enter = |phase| cluster.phase.send_replace(phase);
    let delay = async {
        shutdown.await;
        enter(Phase::Draining);
        sleep(cluster.config.drain_delay).await;
    };
    tokio::select! {
        never = connections.accept(&listener) => never,
        () = delay => {}
        () = interrupt.clone() => drop(enter(Phase::Draining)),
    }
    connections.close(listener);
    let finished = async {
        drop(timeout(IN_FLIGHT_GRACE, connections.all_ended()).await);
        enter(Phase::NotReading);
        connections.all_ended().await;
    };
    tokio::select! {
        () = finished => return,
        () = sleep(cluster.config.drain_timeout) => {}
        () = interrupt.then(|()| sleep(Config::QUICK_DRAIN)) => {}
    }
    enter(Phase::Closing);
    drop(timeout(ABORT_GRACE, connections.all_ended()).await);
}

/// A request meets the layers from the last to the first.
fn router(cluster: Arc<Cluster>) -> Router {
    let wrong_method = async || ApiError::WrongMethod;
    let monitor = cluster.config.monitor.clone();
    let keys = Arc::new(guard::Keys::new(&cluster.config.api_keys));
    api::routes()
        .route("/metrics", axum::routing::get(|| monitor.scrape()))
        .merge(openapi::routes())
        .fallback(async || ApiError::UnknownRoute)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(cluster.clone(), guard::receive_body))
        .layer(from_fn_with_state(keys.clone(), guard::require_key))
        .merge(probes::routes(keys).merge(console::routes()).method_not_allowed_fallback(wrong_method))
        .layer(from_fn_with_state(cluster.clone(), guard::require_own_site))
        .layer(from_fn(api::shape_errors))
        .layer(from_fn_with_state(cluster.clone(), guard::label))
        .with_state(cluster)
}
