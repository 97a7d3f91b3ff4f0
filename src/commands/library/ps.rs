//! `spillway ps`: the models that a running server has loaded.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use spillway_worker::size;

use crate::{
    args,
    common::{
        client::Client,
        report::{columns, say},
    },
};

#[derive(Deserialize)]
struct Health {
    models: Vec<Model>,
    workers: Vec<Worker>,
}

#[derive(Deserialize, Serialize)]
struct Model {
    name: String,
    status: String,
    /// A gateway that `serve` did not start knows only of loaded models.
    #[serde(default = "loaded")]
    state: String,
    max_model_len: Option<u32>,
    idle_seconds: Option<u64>,
    idle_unload: Option<u64>,
}

fn loaded() -> String {
    "loaded".into()
}

#[derive(Deserialize)]
struct Worker {
    model: Option<String>,
    device: String,
    active_requests: u32,
    memory_plan: Vec<MemoryUse>,
}

#[derive(Deserialize)]
struct MemoryUse {
    place: String,
    bytes: u64,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    model: Model,
    devices: Vec<String>,
    /// As planned.
    device_bytes: u64,
    host_bytes: u64,
    active_requests: u32,
}

pub async fn run(args: args::RemoteFlags) -> Result<()> {
    let Health { models, workers } = Client::new(args.url, args.api_key)?.health().await?;
    let rows = Vec::from_iter(models.into_iter().filter(|model| model.state != "unloaded").map(|it| row(it, &workers)));
    say(&match args.json {
        true => format!("{:#}", serde_json::json!({"models": rows})),
        false if rows.is_empty() => "No model is loaded.".into(),
        false => table(&rows),
    });
    Ok(())
}

fn row(model: Model, workers: &[Worker]) -> Row {
    let own = Vec::from_iter(workers.iter().filter(|worker| worker.model.as_ref() == Some(&model.name)));
    let bytes = |is_there: fn(&Worker, &str) -> bool| {
        own.iter()
            .flat_map(|worker| worker.memory_plan.iter().filter(move |line| is_there(worker, &line.place)))
            .map(|line| line.bytes)
            .sum()
    };
    Row {
        devices: own.iter().map(|worker| worker.device.clone()).collect(),
        device_bytes: bytes(|worker, place| place == worker.device),
        host_bytes: bytes(|_, place| place == "host"),
        active_requests: own.iter().map(|worker| worker.active_requests).sum(),
        model,
    }
}

fn table(rows: &[Row]) -> String {
    let planned = |bytes| if bytes > 0 { size(bytes) } else { String::new() };
    let line = |Row { model, devices, device_bytes, host_bytes, active_requests }: &Row| {
        let state = if model.state == "loaded" && model.status != "ok" { &model.status } else { &model.state };
        let left = model.idle_unload.zip(model.idle_seconds).map(|(limit, idle)| limit.saturating_sub(idle));
        [
            model.name.clone(),
            state.clone(),
            devices.join(","),
            planned(*device_bytes),
            planned(*host_bytes),
            model.max_model_len.map_or(String::new(), |tokens| tokens.to_string()),
            active_requests.to_string(),
            left.map_or(String::new(), |seconds| format!("in {seconds} s")),
        ]
    };
    let header = ["name", "state", "device", "VRAM", "RAM", "context", "requests", "unloads"].map(String::from);
    columns([header].into_iter().chain(rows.iter().map(line)), &[3, 4, 5, 6])
}
