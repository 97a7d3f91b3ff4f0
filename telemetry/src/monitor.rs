//! What `--metrics-port` serves: `/metrics`, `/livez`, `/readyz` and `/rolloutz`.

use std::{
    fmt, io,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::json;
use spillway_proto::{ScrapeRequest, SecureChannel, metrics_client::MetricsClient};
use tokio::{task::JoinSet, time::timeout};

use crate::{merge::Merged, recorder};

/// A sibling that is restarting or frozen is left out after this long.
const SIBLING_TIMEOUT: Duration = Duration::from_secs(2);

/// What `/readyz` says. Reason and remedy may be empty.
#[derive(Debug, Clone, Default)]
pub struct Readiness {
    pub ready: bool,
    pub status: &'static str,
    pub reason: String,
    pub remedy: String,
}

impl Readiness {
    pub fn new(ready: bool, status: &'static str) -> Self {
        Self { ready, status, ..Self::default() }
    }
}

/// A scheduler or worker whose metrics are served with this process's own.
#[derive(Clone)]
pub struct Sibling {
    /// A worker's becomes the `worker` label, so it must need no escaping.
    pub name: String,
    pub is_worker: bool,
    pub channel: SecureChannel,
}

type Probe = Box<dyn Fn() -> Readiness + Send + Sync>;

/// A role's face to Prometheus and to probes. Clones share one state.
#[derive(Clone, Default)]
pub struct Monitor {
    probe: Arc<RwLock<Option<Probe>>>,
    rollout_allowed: Arc<AtomicBool>,
    siblings: Arc<RwLock<Vec<Sibling>>>,
}

impl Monitor {
    pub fn with_siblings(siblings: Vec<Sibling>) -> Self {
        Self { siblings: Arc::new(siblings.into()), ..Self::default() }
    }

    /// Puts these in place of the siblings that are workers.
    pub fn replace_workers(&self, workers: impl IntoIterator<Item = Sibling>) {
        let mut siblings = self.siblings.write().unwrap_or_else(PoisonError::into_inner);
        siblings.retain(|sibling| !sibling.is_worker);
        siblings.extend(workers);
    }

    /// From now on `/readyz` asks `probe`. Until the first call, the role is loading.
    pub fn follow(&self, probe: impl Fn() -> Readiness + Send + Sync + 'static) {
        *self.probe.write().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(probe));
    }

    pub fn report(&self, readiness: Readiness) {
        self.follow(move || readiness.clone());
    }

    /// Whether `/rolloutz` passes although the role is unready, since only replacing another process can help it.
    pub fn allow_rollout(&self, rollout_allowed: bool) {
        self.rollout_allowed.store(rollout_allowed, Ordering::Relaxed);
    }

    /// The reply to `GET /metrics`.
    pub async fn scrape(self) -> Response {
        let mut calls = JoinSet::new();
        let siblings = self.siblings.read().unwrap_or_else(PoisonError::into_inner).clone();
        for sibling in siblings {
            calls.spawn(async move {
                let mut client = MetricsClient::new(sibling.channel.clone());
                (timeout(SIBLING_TIMEOUT, client.scrape(ScrapeRequest {})).await, sibling)
            });
        }
        let (mut merged, mut absent) = (Merged::default(), String::new());
        merged.add(&recorder::render(), None);
        for (reply, Sibling { name, is_worker, .. }) in calls.join_all().await {
            match reply {
                Ok(Ok(reply)) => merged.add(&reply.get_ref().text, is_worker.then_some(&name)),
                _ => absent += &format!("# {name} did not answer\n"),
            }
        }
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], format!("{absent}{merged}")).into_response()
    }

    async fn readiness(self, is_rollout_probe: bool) -> Response {
        let asked = self.probe.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(|probe| probe());
        let Readiness { ready, status, reason, remedy } = asked.unwrap_or(Readiness::new(false, "loading"));
        let mut body = json!({"status": status});
        for (key, text) in [("reason", reason), ("remedy", remedy)].into_iter().filter(|(_, text)| !text.is_empty()) {
            body[key] = text.into();
        }
        let passes = ready || is_rollout_probe && self.rollout_allowed.load(Ordering::Relaxed);
        (if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body)).into_response()
    }

    /// Answers on `listener` for as long as the present Tokio runtime lasts.
    pub fn serve(&self, listener: std::net::TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let (metrics, probe, rollout) = (self.clone(), self.clone(), self.clone());
        let routes = Router::new()
            .route("/metrics", get(|| metrics.scrape()))
            .route("/livez", get(async || Json(json!({"status": "ok"}))))
            .route("/readyz", get(|| probe.readiness(false)))
            .route("/rolloutz", get(|| rollout.readiness(true)));
        tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).into_future());
        Ok(())
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Monitor")
    }
}
