//! Runs one case against a server, and works out its TTFT, throughput and expert cache hit rate.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use tokio::{task::JoinSet, time::sleep};

use super::{
    POLL,
    client::Timing,
    health::{Drafts, Health, Phase, Work},
    roofline::{Roofline, roofline},
};
use crate::{args::Case, common::client::Client};

/// How long the workers' counters may take to reach `/health` after the last token has come.
const COUNTER_LAG: Duration = Duration::from_secs(2);

/// Times are medians over the rounds, and counts are means. What is unknown or does not apply is `None`.
#[derive(Serialize)]
pub struct Figures {
    pub case: String,
    pub decode_tok_s: Option<f64>,
    pub total_tok_s: f64,
    /// TTFT, the time to first token.
    #[serde(rename = "first_token_ms")]
    pub ttft_ms: f64,
    pub prefill_tok_s: f64,
    pub prefill: Traffic,
    pub decode: Traffic,
    /// In all the timed rounds.
    pub drafts: Drafts,
    pub limit: Option<Roofline>,
    pub share_of_limit: Option<f64>,
    /// Whether the workers ran just the tokens that were asked for.
    pub undisturbed: bool,
}

#[derive(Serialize)]
pub struct Traffic {
    pub hit_rate: Option<f64>,
    pub pcie_bytes_per_token: Option<f64>,
    pub cpu_bytes_per_token: Option<f64>,
}

struct Round {
    ttft: f64,
    decode_tok_s: f64,
    seconds: f64,
}

pub async fn measure(client: &Client, case: Case, rounds: u32, vocabulary: u32) -> Result<Figures> {
    let cold = client.health().await?;
    round(client, case, vocabulary).await?;
    let before = counters_after(client, &cold, case.rows() as f64).await?;
    let mut timed = Vec::new();
    for _ in 0..rounds {
        timed.push(round(client, case, vocabulary).await?);
    }
    let rows = case.rows() as f64 * f64::from(rounds);
    let after = counters_after(client, &before, rows).await?;

    let work = || after.work_since(&before);
    let total = work().fold(Work::default(), |sum, (worker, work)| sum.zip(worker.contribution(work), |a, b| a + b));
    let drafts = total.drafts();
    // The limit is in steps, and an accepted draft took none.
    let stepped = (total.decode.tokens - drafts.drafted) / (total.decode.tokens - drafts.drafted + drafts.accepted);
    let limit = roofline(
        work().filter_map(|(worker, work)| Some((worker.reads?, worker.bandwidths.unwrap_or_default(), work.decode))),
    );
    let stages = work().map(|(_, work)| work.decode.steps).sum::<f64>() / total.decode.steps;
    let limit = limit.map(|limit| limit.through(stages));
    let ttft = median(timed.iter().map(|round| round.ttft));
    // A single token, or a reply that came in one piece, has no rate.
    let decode_tok_s = Some(median(timed.iter().map(|round| round.decode_tok_s))).filter(|rate| rate.is_finite());
    let tokens_out = f64::from(case.output) * f64::from(case.streams);
    Ok(Figures {
        case: case.to_string(),
        decode_tok_s,
        total_tok_s: median(timed.iter().map(|round| tokens_out / round.seconds)),
        ttft_ms: 1000.0 * ttft,
        prefill_tok_s: f64::from(case.prompt) / ttft,
        prefill: traffic(&total.prefill),
        decode: traffic(&total.decode),
        drafts,
        share_of_limit: limit.as_ref().and_then(|limit| Some(stepped * decode_tok_s? / limit.decode_tok_s?)),
        limit,
        undisturbed: total.tokens() == rows,
    })
}

async fn round(client: &Client, case: Case, vocabulary: u32) -> Result<Round> {
    let requests: Vec<_> = case.prompts(vocabulary).iter().map(|prompt| client.complete(prompt, case.output)).collect();
    let started = Instant::now();
    let mut streams = JoinSet::from_iter(requests);
    let mut timings: Vec<Timing> = Vec::new();
    while let Some(timing) = streams.join_next().await {
        timings.push(timing??);
    }
    Ok(Round {
        seconds: started.elapsed().as_secs_f64(),
        ttft: median(timings.iter().map(|timing| timing.ttft)),
        decode_tok_s: median(timings.iter().map(|timing| f64::from(case.output - 1) / (timing.latency - timing.ttft))),
    })
}

/// `/health`, once it shows `rows` more tokens run than `earlier` did, or has had time to.
async fn counters_after(client: &Client, earlier: &Health, rows: f64) -> Result<Health> {
    let started = Instant::now();
    loop {
        let health: Health = client.health().await?;
        let counted: f64 = health.work_since(earlier).map(|(worker, work)| worker.contribution(work).tokens()).sum();
        if counted >= rows || started.elapsed() > COUNTER_LAG {
            return Ok(health);
        }
        sleep(POLL).await;
    }
}

fn traffic(Phase { experts, tokens, .. }: &Phase) -> Traffic {
    let counted = |figure: f64| (experts.uses() > 0.0 && *tokens > 0.0).then_some(figure);
    Traffic {
        hit_rate: counted(experts.hits / experts.uses()),
        pcie_bytes_per_token: counted(experts.pulled_bytes / tokens),
        cpu_bytes_per_token: counted(experts.cpu_bytes / tokens),
    }
}

/// There must be a value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
