//! `spillway bench`: measures a server over HTTP, either one that is running or one that it starts.

mod client;
mod health;
mod kernels;
mod measure;
mod roofline;
mod text;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    args,
    common::{client::Client, net::bind, report::say},
    os,
    supervisor::{Supervisor, Timeouts, local_cluster::launch},
};
use health::Health;

const POLL: Duration = Duration::from_millis(50);

pub async fn run(args: args::Bench, flags: args::Environment) -> Result<()> {
    if args.by_kernel {
        return kernels::run(args).await;
    }
    let client = |url| Client::new(url, args.api_key.clone());
    if let Some(url) = &args.url {
        let client = client(url.clone())?;
        return measure_all(&args, &client, client.health().await?).await;
    }
    let stop = os::stop_signal()?;
    let http = bind(args::LOOPBACK, 0)?;
    let client = client(http.local_addr()?.into())?;
    let mut supervisor = Supervisor::new(flags, Timeouts::default())?;
    let work = async {
        launch(&args.model, &args.device, (&args.engine, &args.split), http, &mut supervisor).await?;
        measure_all(&args, &client, loaded(&client).await?).await
    };
    let outcome = tokio::select! {
        biased;
        () = stop => Err(anyhow!("stopped before the measurement was done")),
        outcome = work => outcome,
    };
    supervisor.stop().await;
    outcome
}

/// Waits until every worker has either loaded or given up.
async fn loaded(client: &Client) -> Result<Health> {
    loop {
        let health: Health = client.health().await?;
        if health.status != "loading" && health.workers.iter().all(|worker| worker.status != "loading") {
            return Ok(health);
        }
        sleep(POLL).await;
    }
}

async fn measure_all(args: &args::Bench, client: &Client, health: Health) -> Result<()> {
    let problem = [&health.reason, &health.remedy].into_iter().flatten().cloned().collect::<Vec<_>>().join("; ");
    match health.status.as_str() {
        "ok" => {}
        "degraded" => tracing::warn!("the server is degraded: {problem:?}"),
        status => bail!("the server is {status}: {problem}"),
    }
    let facts = health.model.zip(health.max_model_len.zip(health.vocab_size));
    let (model, (context, vocabulary)) = facts.context("the server's /health does not describe its model")?;
    let capacities =
        health.workers.iter().filter(|it| it.takes_requests()).filter_map(|worker| worker.capacity.as_ref());
    let max_running = capacities.map(|capacity| capacity.max_running).fold(0, u32::saturating_add);

    let mut cases = Vec::new();
    for case in args::choose_cases(&args.cases, context, max_running)? {
        tracing::debug!("measuring {case}");
        let figures = measure::measure(client, case, args.rounds, vocabulary).await;
        let figures = figures.with_context(|| format!("case {case}"))?;
        if !figures.undisturbed {
            tracing::warn!("case {case} was disturbed by other requests, a full KV cache or a restart");
        }
        cases.push(figures);
    }
    say(&if args.json {
        let report = json!({"model": model, "status": health.status, "rounds": args.rounds, "workers": health.workers, "cases": cases});
        format!("{report:#}")
    } else {
        text::report(&model, args.rounds, &health.workers, &cases)
    });
    Ok(())
}
