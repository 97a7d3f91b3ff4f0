//! `spillway unload`: has a running server give a model's memory back.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    args,
    common::{
        client::Client,
        report::{printable, say},
    },
};

pub async fn run(args::Unload { name, server }: args::Unload) -> Result<()> {
    let client = Client::new(server.url, server.api_key)?;
    // It says what is wrong with the address or the key, and does not wait for ever as the next call may.
    client.health::<Value>().await?;
    let reply = client.post("/models/unload", &name.map_or(json!({}), |name| json!({"model": name}))).await?;
    let names = Vec::from_iter(reply["unloaded"].as_array().into_iter().flatten().filter_map(Value::as_str));
    say(&match server.json {
        true => format!("{reply:#}"),
        false if names.is_empty() => "There was nothing to unload.".into(),
        false => format!("Unloaded {}.", printable(&names.join(", "))),
    });
    Ok(())
}
