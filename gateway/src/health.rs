//! The probes. They need no API key, and tell callers without one only the status.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use spillway_proto::{ExpertCounters, Health, Kernel, Phase, WorkerState};

use crate::auth::is_authorized;
use crate::cluster::{Cluster, Verdict};

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/livez", get(async || Json(json!({"status": "ok"}))))
        .route("/readyz", get(async |cluster: State<Arc<Cluster>>| brief(cluster.view().verdict().health)))
        .route("/health", get(health))
}

/// Has `--metrics-port` answer `/readyz` as this port does.
pub fn report_to_monitor(cluster: &Arc<Cluster>) {
    let gateway = Arc::downgrade(cluster);
    cluster.config.monitor.follow(move || {
        let health = gateway.upgrade().map_or(Health::Unavailable, |cluster| cluster.view().verdict().health);
        spillway_telemetry::Readiness::new(health.serves(), health.label())
    });
}

fn code(health: Health) -> StatusCode {
    if health.serves() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn brief(health: Health) -> (StatusCode, Json<Value>) {
    (code(health), Json(json!({"status": health.label()})))
}

async fn health(State(cluster): State<Arc<Cluster>>, headers: HeaderMap) -> (StatusCode, Json<Value>) {
    let view = cluster.view();
    let Verdict { health, reason, remedy } = view.verdict();
    if !is_authorized(&cluster.config, &headers) {
        return brief(health);
    }
    let (state, served) = (view.state.as_ref(), view.last_served().ok());
    let report = json!({
        "status": health.label(),
        "reason": non_empty(reason),
        "remedy": non_empty(remedy),
        "model": served.as_ref().map(|served| &served.model.name),
        "max_model_len": served.as_ref().map(|served| served.context),
        "vocab_size": served.as_ref().map(|served| served.model.vocab_size),
        "gateway": {"pid": std::process::id()},
        "scheduler": {"pid": state.map(|s| s.scheduler_pid), "queued_requests": state.map(|s| s.queued_requests)},
        "workers": state.iter().flat_map(|state| &state.workers).filter_map(worker).collect::<Value>(),
    });
    (code(health), Json(report))
}

fn worker(state: &WorkerState) -> Option<Value> {
    let status = state.status.as_ref()?;
    let memory_plan = status
        .memory_plan
        .iter()
        .map(|line| json!({"name": line.name, "place": line.place, "bytes": line.bytes, "detail": line.detail}));
    Some(json!({
        "id": status.id,
        // To `kill`, 0 means the caller's whole group, so a lost worker must not be shown with it.
        "pid": (status.pid != 0).then_some(status.pid),
        "device": status.device,
        "status": status.health().label(),
        "reason": non_empty(&status.reason),
        "remedy": non_empty(&status.remedy),
        "active_requests": state.active_requests,
        "kernels": status.kernels.iter().map(kernel).collect::<Value>(),
        "progress": status.progress.as_ref().map(|p| json!({"stage": p.stage, "done": p.done, "total": p.total})),
        "warnings": status.warnings,
        "draining": status.draining,
        "free_pages": state.free_pages,
        "capacity": status.capacity.as_ref().map(|capacity| json!({
            "pages": capacity.pages,
            "page_tokens": capacity.page_tokens,
            "max_running": capacity.max_running,
            "max_prefill_tokens": capacity.max_prefill_tokens,
            "max_model_len": capacity.max_model_len,
        })),
        "memory_plan": memory_plan.collect::<Value>(),
        "experts": status.experts.map(experts),
        "work": status.work.map(|work| json!({"prefill": work.prefill.map(phase), "decode": work.decode.map(phase)})),
        "reads": status.reads.map(|reads| json!({
            "dense_bytes": reads.dense_bytes,
            "expert_bytes": reads.expert_bytes,
            "experts": reads.experts,
            "experts_per_token": reads.experts_per_token,
            "kv_bytes_per_token": reads.kv_bytes_per_token,
            "state_bytes_per_sequence": reads.state_bytes_per_sequence,
        })),
        "bandwidths": status.bandwidths.map(|rates| json!({"memory": rates.memory, "bus": rates.bus, "cpu": rates.cpu})),
    }))
}

fn phase(phase: Phase) -> Value {
    json!({
        "steps": phase.steps,
        "tokens": phase.tokens,
        "context_tokens": phase.context_tokens,
        "experts": phase.experts.map(experts),
    })
}

fn experts(experts: ExpertCounters) -> Value {
    json!({
        "hits": experts.hits,
        "pulls": experts.pulls,
        "cpu_runs": experts.cpu_runs,
        "pulled_bytes": experts.pulled_bytes,
        "cpu_bytes": experts.cpu_bytes,
    })
}

fn kernel(kernel: &Kernel) -> Value {
    let rejected = kernel.rejected.iter().map(|loser| json!({"name": loser.name, "reason": loser.reason}));
    json!({"op": kernel.op, "format": kernel.format, "chosen": kernel.chosen, "rejected": rejected.collect::<Value>()})
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
