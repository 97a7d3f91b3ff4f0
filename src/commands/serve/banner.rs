//! What `serve` prints: each worker's memory plan, and a request to try once the server is ready.

use std::{collections::HashMap, convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use spillway_proto::{
    ClusterState, GetMetadataRequest, Health, MemoryUse, MetadataAssembler, ModelMetadata, Offer, SecureChannel, Stage,
    WatchClusterRequest, WorkerStatus, scheduler_client::SchedulerClient,
};
use tokio::{sync::watch, time::sleep};

use crate::common::{
    client::Client,
    net::reachable,
    report::{printable, say},
};

const RETRY: Duration = Duration::from_millis(100);

pub async fn follow(
    scheduler: SecureChannel,
    address: SocketAddr,
    offer: watch::Receiver<Offer>,
    has_key: bool,
) -> Result<Infallible> {
    let address = reachable(address);
    let names = Vec::from_iter(offer.borrow().models.iter().map(|model| printable(&model.name)));
    let model = offer.borrow().find(None).map(|model| model.name.clone()).unwrap_or_default();
    if offer.borrow().on_demand {
        let listed: String = names.iter().map(|name| format!("\n  {name}")).collect();
        let listed = if names.is_empty() { " none yet; `spillway pull` gets one" } else { &listed };
        say(&format!("These models are at http://{address}, and load when a request names them:{listed}"));
    }
    let mut client = SchedulerClient::new(scheduler);
    let gateway = Client::new(address.into(), None)?;
    let mut shown = Shown::default();
    loop {
        if let Ok(mut states) = client.watch_cluster(WatchClusterRequest {}).await {
            while let Ok(Some(state)) = states.get_mut().message().await {
                shown.plans(&state);
                if state.health() == Health::Unavailable && !offer.borrow().on_demand && shown.problem != state.reason {
                    say(&format!(
                        "Not serving: {}\nRemedy: {}\nSee http://{address}/health",
                        state.reason, state.remedy
                    ));
                    shown.problem.clone_from(&state.reason);
                }
                let served = state.models.iter().find(|it| it.name == model && it.health().serves());
                if let Some(served) = served.filter(|_| !shown.ready || !shown.problem.is_empty()) {
                    // The gateway still has the tokenizer to load.
                    while !gateway.get("/readyz").await.is_ok_and(|(status, _)| status.is_success()) {
                        sleep(RETRY).await;
                    }
                    let length = served.max_model_len;
                    say(&format!("Serving {model} at http://{address}, with a context of {length} tokens."));
                    shown.problem.clear();
                    if !std::mem::replace(&mut shown.ready, true) {
                        let metadata = fetch_metadata(&mut client, served.metadata_digest.clone()).await;
                        let chats = metadata.is_some_and(|metadata| metadata.chat_template.is_some());
                        say(&format!("\n{}\n", example(address, &model, chats, has_key)));
                        say(&format!("The console is at http://{address}/"));
                    }
                }
            }
        }
        sleep(RETRY).await;
    }
}

#[derive(Default)]
struct Shown {
    plans: HashMap<String, Vec<MemoryUse>>,
    problem: String,
    ready: bool,
}

impl Shown {
    fn plans(&mut self, state: &ClusterState) {
        for worker in state.workers.iter().filter_map(|worker| worker.status.as_ref()) {
            if !worker.memory_plan.is_empty() && self.plans.get(&worker.id) != Some(&worker.memory_plan) {
                say(&plan(worker));
                self.plans.insert(worker.id.clone(), worker.memory_plan.clone());
            }
        }
    }
}

fn plan(worker: &WorkerStatus) -> String {
    let width = worker.memory_plan.iter().map(|line| line.name.len()).max().unwrap_or(0);
    let stage =
        worker.stage.as_ref().map_or(String::new(), |Stage { group, index, count, first_layer, end_layer, .. }| {
            format!(
                ", stage {} of {count} of {group}, layers {first_layer} to {}",
                index + 1,
                end_layer.saturating_sub(1)
            )
        });
    let mut text = format!("Memory plan of {} ({}{stage}):", worker.id, worker.device);
    for MemoryUse { name, place, bytes, detail } in &worker.memory_plan {
        text += format!("\n  {name:width$}  {place:7} {:>10}  {detail}", ByteSize(*bytes).to_string()).trim_end();
    }
    text
}

async fn fetch_metadata(client: &mut SchedulerClient<SecureChannel>, digest: String) -> Option<ModelMetadata> {
    let mut chunks = client.get_model_card(GetMetadataRequest { digest }).await.ok()?.into_inner();
    let mut assembler = MetadataAssembler::default();
    loop {
        if let Some(metadata) = assembler.push(&chunks.message().await.ok()??).ok()? {
            return Some(metadata);
        }
    }
}

fn example(address: SocketAddr, model: &str, chats: bool, has_key: bool) -> String {
    let (route, field, input) = match chats {
        true => ("chat/completions", "messages", json!([{"role": "user", "content": "Say hello."}])),
        false => ("completions", "prompt", json!("Once upon a time")),
    };
    let body = json!({"model": model, field: input, "max_tokens": 32}).to_string();
    if cfg!(windows) {
        // PowerShell's versions differ in how they pass quotes on to curl.
        let key = if has_key { r#" -Headers @{Authorization = "Bearer $env:SPILLWAY_API_KEY"}"# } else { "" };
        let (url, body) = (format!("http://{address}/v1/{route}"), body.replace('\'', "''"));
        let kind = "application/json; charset=utf-8";
        return format!(
            "Invoke-RestMethod '{url}' -Method Post -ContentType '{kind}'{key} `\n  -Body '{body}' | ConvertTo-Json -Depth 9"
        );
    }
    let body = body.replace('\'', r"'\''");
    let key = if has_key { r#" -H "Authorization: Bearer $SPILLWAY_API_KEY""# } else { "" };
    format!("curl 'http://{address}/v1/{route}' -H 'Content-Type: application/json'{key} \\\n  -d '{body}'")
}
