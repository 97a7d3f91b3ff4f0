//! The probes. They need no API key, and tell callers without one only the status.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use spillway_proto::{Drafts, ExpertCounters, GroupState, Health, Kernel, Phase, Stage, WorkerState};

use super::guard::Keys;
use crate::cluster::{Cluster, Entry, HealthStatus, ModelReport, View};

pub fn routes(keys: Arc<Keys>) -> Router<Arc<Cluster>> {
    Router::new()
        .route("/livez", get(async || Json(json!({"status": "ok"}))))
        .route("/readyz", get(ready))
        .route("/health", get(health))
        .layer(Extension(keys))
}

/// Has `--metrics-port` answer `/readyz` as this port does.
pub fn report_to_monitor(cluster: &Arc<Cluster>) {
    let gateway = Arc::downgrade(cluster);
    cluster.config.monitor.follow(move || {
        let health = gateway.upgrade().map_or(Health::Unavailable, |cluster| readiness(&cluster));
        spillway_telemetry::Readiness::new(health.serves(), health.label())
    });
}

fn status(cluster: &Cluster, view: &View) -> (Health, String, String) {
    let draining =
        HealthStatus::new(Health::Unavailable, "the gateway is shutting down", "use another, or start it again");
    if cluster.is_draining() { draining.owned() } else { cluster.health(view) }
}

fn readiness(cluster: &Cluster) -> Health {
    status(cluster, &cluster.view()).0
}

fn code(health: Health) -> StatusCode {
    if health.serves() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn brief(health: Health) -> (StatusCode, Json<Value>) {
    (code(health), Json(json!({"status": health.label()})))
}

async fn ready(
    State(cluster): State<Arc<Cluster>>,
    Extension(keys): Extension<Arc<Keys>>,
    headers: HeaderMap,
) -> (StatusCode, Json<Value>) {
    let view = cluster.view();
    let (health, reason, remedy) = status(&cluster, &view);
    if health.serves() || keys.admit(&headers).is_none() {
        return brief(health);
    }
    (code(health), Json(json!({"status": health.label(), "reason": non_empty(&reason), "remedy": non_empty(&remedy)})))
}

async fn health(
    State(cluster): State<Arc<Cluster>>,
    Extension(keys): Extension<Arc<Keys>>,
    headers: HeaderMap,
) -> (StatusCode, Json<Value>) {
    let (view, is_draining) = (cluster.view(), cluster.is_draining());
    let (health, reason, remedy) = status(&cluster, &view);
    if keys.admit(&headers).is_none() {
        return brief(health);
    }
    let (state, served) = (view.state.as_ref(), view.last_served(None).ok());
    let warnings = view
        .entries()
        .flat_map(|entry| entry.warnings().iter().map(move |warning| format!("{}: {warning}", entry.name())));
    let offered = cluster.offered(&view);
    let models: Value = match view.offer_on_demand() {
        Some(_) => offered.iter().map(|report| offered_model(report, &view)).collect(),
        None => view.entries().map(|entry| with_use(model(entry), offered.first())).collect(),
    };
    let default = view.offer_on_demand().and_then(|offer| offer.find(None)).map(|model| &model.name);
    let workers = state.iter().flat_map(|state| &state.workers).filter_map(|state| worker(state, &view));
    let report = json!({
        "status": health.label(),
        "reason": non_empty(&reason),
        "remedy": non_empty(&remedy),
        "warnings": warnings.collect::<Value>(),
        "draining": is_draining,
        "model": default.or(served.as_ref().map(|served| &served.model.name)),
        "max_model_len": served.as_ref().map(|served| served.context),
        "vocab_size": served.as_ref().map(|served| served.model.vocab_size),
        "models": models,
        "gateway": {"pid": std::process::id()},
        "scheduler": {"pid": state.map(|s| s.scheduler_pid), "queued_requests": state.map(|s| s.queued_requests)},
        "groups": state.iter().flat_map(|state| &state.groups).map(group).collect::<Value>(),
        "workers": workers.collect::<Value>(),
    });
    (code(health), Json(report))
}

fn model(entry: Entry<'_>) -> Value {
    let (HealthStatus { health, reason, remedy }, served) = (entry.status(), entry.served());
    json!({
        "name": entry.name(),
        "status": health.label(),
        "reason": non_empty(reason),
        "remedy": non_empty(remedy),
        "warnings": entry.warnings(),
        "max_model_len": served.as_ref().map(|served| served.context),
        "vocab_size": served.as_ref().map(|served| served.model.vocab_size),
    })
}

fn offered_model(report: &ModelReport<'_>, view: &View) -> Value {
    let entry = view.entry(&report.model.name).filter(|_| report.model.is_started());
    let served = entry.and_then(|entry| entry.served());
    let model = json!({
        "name": report.model.name,
        "status": report.health.label(),
        "reason": non_empty(&report.reason),
        "remedy": non_empty(&report.remedy),
        "warnings": entry.map_or(&[][..], |entry| entry.warnings()),
        "max_model_len": served.as_ref().map(|served| served.context),
        "vocab_size": served.as_ref().map(|served| served.model.vocab_size),
    });
    with_use(model, Some(report))
}

/// Adds what is known of a model only under `spillway serve`.
fn with_use(mut model: Value, report: Option<&ModelReport<'_>>) -> Value {
    if let Some(report) = report {
        model["state"] = report.state.into();
        model["task"] = report.model.task().as_str_name().trim_start_matches("TASK_").to_lowercase().into();
        model["aliases"] = report.model.aliases.clone().into();
        model["running_requests"] = report.running.into();
        model["waiting_requests"] = report.waiting.into();
        model["idle_seconds"] = report.idle_seconds.into();
        model["idle_unload"] = Some(report.model.idle_unload_seconds).filter(|&seconds| seconds > 0).into();
    }
    model
}

fn group(group: &GroupState) -> Value {
    json!({
        "name": group.name,
        "status": group.health().label(),
        "reason": non_empty(&group.reason),
        "remedy": non_empty(&group.remedy),
        "workers": group.workers.iter().map(|id| non_empty(id)).collect::<Value>(),
    })
}

fn stage(stage: &Stage) -> Value {
    json!({
        "group": stage.group,
        "number": u64::from(stage.index) + 1,
        "count": stage.count,
        "layers": (stage.end_layer > 0).then(|| json!({"first": stage.first_layer, "last": stage.end_layer - 1})),
    })
}

fn worker(state: &WorkerState, view: &View) -> Option<Value> {
    let status = state.status.as_ref()?;
    let offered = view.offer.iter().flat_map(|offer| &offer.models).find(|model| model.has_worker(&status.id));
    let process = offered.and_then(|model| model.workers.iter().find(|worker| worker.id == status.id));
    let failure = process.filter(|process| process.restarts > 0);
    let memory_plan = status
        .memory_plan
        .iter()
        .map(|line| json!({"name": line.name, "place": line.place, "bytes": line.bytes, "detail": line.detail}));
    Some(json!({
        "id": status.id,
        // To `kill`, 0 means the caller's whole group, so a lost worker must not be shown with it.
        "pid": (status.pid != 0).then_some(status.pid),
        "device": status.device,
        "model": non_empty(&state.model).or(offered.map(|model| &*model.name)),
        "restarts": process.map(|process| process.restarts),
        "last_failure": failure.map(|process| json!({"reason": process.last_failure, "time": process.last_failure_at})),
        "stage": status.stage.as_ref().map(stage),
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
        "cache": status.cache.map(|cache| json!({
            "running_pages": cache.running_pages,
            "cached_pages": cache.cached_pages,
            "backed_pages": cache.backed_pages,
            "prompt_tokens": cache.prompt_tokens,
            "cached_tokens": cache.cached_tokens,
        })),
        "residency": status.residency.as_ref().map(|residency| json!({
            "layers": residency.layers,
            "experts_per_layer": residency.experts_per_layer,
            "resident": BASE64_STANDARD.encode(&residency.resident),
        })),
        "memory_plan": memory_plan.collect::<Value>(),
        "experts": status.experts.map(experts),
        "work": status.work.map(|work| json!({
            "prefill": work.prefill.map(phase),
            "decode": work.decode.map(phase),
            "lookup_drafts": work.lookup_drafts.map(drafts),
            "head_drafts": work.head_drafts.map(drafts),
        })),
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

fn drafts(drafts: Drafts) -> Value {
    json!({"drafted": drafts.drafted, "accepted": drafts.accepted})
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
    let rejected = kernel
        .rejected
        .iter()
        .map(|loser| json!({"name": loser.name, "reason": loser.reason, "degrades": !loser.harmless}));
    json!({"op": kernel.op, "format": kernel.format, "chosen": kernel.chosen, "rejected": rejected.collect::<Value>()})
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
