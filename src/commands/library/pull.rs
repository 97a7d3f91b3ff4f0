//! `spillway pull`: downloads a model into the hub cache, or brings it up to date.

use anyhow::Result;
use serde_json::json;
use spillway_worker::size;

use crate::{
    args,
    common::{
        model,
        report::{printable, say},
    },
};

pub async fn run(args: args::Pull) -> Result<()> {
    let entry = spillway_hub::pull(&args.model, &args.revision, model::check).await?;
    say(&if args.json {
        let path = entry.path.to_string_lossy();
        format!("{:#}", json!({"name": entry.name, "commit": entry.commit, "path": path, "bytes": entry.bytes}))
    } else {
        let name = printable(&entry.name);
        format!("{name} is in the cache ({}). Serve it with `spillway serve --model {name}`.", size(entry.bytes))
    });
    Ok(())
}
