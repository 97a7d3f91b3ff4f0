//! The HTTP server and its routes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::serve::ListenerExt;
use futures_util::FutureExt;
use tokio::time::sleep;

use crate::auth::is_authorized;
use crate::cluster::Cluster;
use crate::error::{ApiError, Result, shape_by_route};
use crate::{Config, anthropic, health, openai, openapi, responses, tokenize};

/// How long running requests may go on after the shutdown signal.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// How long those that are then cut short have to tell their clients.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Serves HTTP on `listener` until `shutdown` resolves. The scheduler may start later, and may come and go.
pub async fn run(
    config: Config,
    listener: std::net::TcpListener,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let address = config.scheduler.clone();
    let cluster = Arc::new(Cluster::new(config).map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is no scheduler address: {error}"))
    })?);
    health::report_to_monitor(&cluster);
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| {
        // Tokens are small and milliseconds apart, which Nagle's algorithm would turn into bursts.
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
    });
    let shutdown = shutdown.shared();
    let server = axum::serve(listener, router(cluster.clone())).with_graceful_shutdown(shutdown.clone());
    let deadline = async {
        shutdown.clone().await;
        sleep(SHUTDOWN_GRACE).await;
        cluster.closing.send_replace(true);
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        result = server => result,
        () = deadline => Ok(()),
        never = cluster.follow(shutdown.clone()) => never,
    }
}

fn router(cluster: Arc<Cluster>) -> Router {
    let wrong_method = async || ApiError::WrongMethod;
    let monitor = cluster.config.monitor.clone();
    openai::routes()
        .route("/metrics", axum::routing::get(|| monitor.scrape()))
        .merge(responses::routes())
        .merge(anthropic::routes())
        .merge(tokenize::routes())
        .merge(openapi::routes())
        .fallback(async || ApiError::UnknownRoute)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(cluster.clone(), require_key))
        .merge(health::routes().method_not_allowed_fallback(wrong_method))
        .layer(from_fn(shape_by_route))
        .with_state(cluster)
}

async fn require_key(State(cluster): State<Arc<Cluster>>, request: Request, next: Next) -> Result<Response> {
    if is_authorized(&cluster.config, request.headers()) {
        Ok(next.run(request).await)
    } else {
        Err(ApiError::Unauthorized)
    }
}
