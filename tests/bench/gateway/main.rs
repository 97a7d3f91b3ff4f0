//! What the gateway costs: the time that it adds to a first token, and the tokens that it streams on one core.
//!
//!     cargo run --release --example gateway-bench -- target/release/spillway --tokenizer FOLDER/tokenizer.json
//!
//! A real gateway, with an API key, metrics and its usual log, is pinned to one core. A real scheduler, the scripted
//! worker and the clients run on another. It needs Linux and `taskset`.

mod client;
mod worker;

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use spillway_proto::scheduler_client::SchedulerClient;
use spillway_proto::{GenerateRequest, Request};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::transport::Channel;

use self::client::{Ask, Client, KEY, Protocol};
use self::worker::Script;

const PROTOCOLS: [Protocol; 3] = [Protocol::Chat, Protocol::Responses, Protocol::Anthropic];
const WARM_UP: usize = 20;
/// The unit of the times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Parser)]
struct Args {
    /// The `spillway` binary
    binary: PathBuf,
    /// A real model's tokenizer.json
    #[arg(long)]
    tokenizer: PathBuf,
    /// The core of the gateway
    #[arg(long, default_value_t = 1)]
    core: u32,
    /// The core of all else
    #[arg(long, default_value_t = 0)]
    other_core: u32,
    /// The lengths of the prompts whose first token is timed
    #[arg(long, value_delimiter = ',', default_value = "32,1024")]
    prompt_words: Vec<usize>,
    /// First tokens timed for each protocol and prompt
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Streams at once. Each gets one token a step
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1000))]
    streams: u32,
    /// The tokens of each stream
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=50_000))]
    tokens: u32,
    /// The length of the worker's step
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    step_ms: u64,
}

struct Bench<'a> {
    args: &'a Args,
    script: &'a Script,
    scheduler: SchedulerClient<Channel>,
    last_request: watch::Receiver<Request>,
    port: u16,
    pid: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let script = std::fs::read(&args.tokenizer).map_err(Into::into).and_then(Script::new).context("--tokenizer")?;
    let pin = ["-pc".into(), args.other_core.to_string(), std::process::id().to_string()];
    ensure!(Command::new("taskset").args(pin).output().await?.status.success(), "cannot run on --other-core");
    let (_scheduler, scheduler_port) = start(&args, args.other_core, &["scheduler"]).await?;
    let address = format!("127.0.0.1:{scheduler_port}");
    let (gateway, port) = start(&args, args.core, &["gateway", "--api-key", KEY, "--scheduler", &address]).await?;
    let (last, last_request) = watch::channel(Request::default());
    let (scheduler, pid) = (SchedulerClient::new(spillway_proto::channel(&address)?), gateway.id().context("no pid")?);
    let mut bench = Bench { args: &args, script: &script, scheduler, last_request, port, pid };
    tokio::select! {
        ended = script.play(spillway_proto::channel(&address)?, Duration::from_millis(args.step_ms), &last) => ended,
        measured = bench.run() => measured,
    }
}

/// Starts a role, and waits until it listens.
async fn start(args: &Args, core: u32, flags: &[&str]) -> Result<(Child, u16)> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = Command::new("taskset");
    command.args(["-c", &core.to_string()]).arg(&args.binary).args(flags).args(["--port", &port.to_string()]);
    let mut child = command.stdin(Stdio::null()).stderr(tempfile::tempfile()?).kill_on_drop(true).spawn()?;
    while Client::connect(port).await.is_err() {
        ensure!(child.try_wait()?.is_none(), "this failed: {:?}", command.as_std());
        sleep(Duration::from_millis(20)).await;
    }
    Ok((child, port))
}

impl Bench<'_> {
    async fn run(&mut self) -> Result<()> {
        let (hello, start) = (Ask::new(Protocol::Chat, "Hello", 1), Instant::now());
        while let Err(error) = Client::connect(self.port).await?.stream(&hello, &self.script.words[0].1).await {
            ensure!(start.elapsed().as_secs() < 60, error);
            sleep(Duration::from_millis(100)).await;
        }
        println!("First token, in ms\nprotocol   prompt tokens  direct  gateway   added  added at p99  CPU time");
        for &words in &self.args.prompt_words {
            for protocol in PROTOCOLS {
                self.first_token(protocol, words).await?;
            }
        }
        println!("\n{} streams, with a step of {} ms", self.args.streams, self.args.step_ms);
        println!("protocol   tokens/s  share of the core  tokens/s of CPU time  tokens a write");
        for protocol in PROTOCOLS {
            self.throughput(protocol).await?;
        }
        Ok(())
    }

    /// Each request goes through the gateway, and then, as the worker got it, straight to the scheduler.
    async fn first_token(&mut self, protocol: Protocol, words: usize) -> Result<()> {
        let (mut client, mut through, mut direct) = (Client::connect(self.port).await?, Vec::new(), Vec::new());
        let (all, mut random) = (&self.script.words, fastrand::Rng::with_seed(1));
        let (rounds, used) = (WARM_UP + self.args.rounds as usize, self.cpu_seconds()?);
        for _ in 0..rounds {
            let prompt: String = (0..words).map(|_| &*all[random.usize(..all.len())].1).collect();
            through.push(client.stream(&Ask::new(protocol, &prompt, 2), &all[0].1).await?);
            direct.push(self.call_scheduler().await?);
        }
        let used = (self.cpu_seconds()? - used) * 1e3 / rounds as f64;
        let ([through, through_p99], [direct, direct_p99]) = (quantiles(through), quantiles(direct));
        let (name, tokens) = (format!("{protocol:?}"), self.last_request.borrow().prompt.len());
        let (added, added_p99) = (through - direct, through_p99 - direct_p99);
        println!("{name:10} {tokens:13} {direct:7.3} {through:8.3} {added:7.3} {added_p99:13.3} {used:9.2}");
        Ok(())
    }

    async fn call_scheduler(&mut self) -> Result<Duration> {
        let request = GenerateRequest { request: Some(self.last_request.borrow().clone()), ..Default::default() };
        let (start, mut first) = (Instant::now(), None);
        let mut events = self.scheduler.generate(request).await?.into_inner();
        while let Some(event) = events.message().await? {
            first = first.or((!event.tokens.is_empty()).then(|| start.elapsed()));
        }
        first.context("the scheduler sent no token")
    }

    async fn throughput(&self, protocol: Protocol) -> Result<()> {
        let (ask, mut streams) = (Arc::new(Ask::new(protocol, "Hello", self.args.tokens)), JoinSet::new());
        let (start, used, writes) = (Instant::now(), self.cpu_seconds()?, self.writes()?);
        for _ in 0..self.args.streams {
            let (mut client, ask, word) =
                (Client::connect(self.port).await?, ask.clone(), self.script.words[0].1.clone());
            streams.spawn(async move { client.stream(&ask, &word).await });
        }
        streams.join_all().await.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        let (seconds, used) = (start.elapsed().as_secs_f64(), self.cpu_seconds()? - used);
        let (name, tokens) = (format!("{protocol:?}"), f64::from(self.args.streams * self.args.tokens));
        let (rate, share, batched) = (tokens / seconds, used / seconds, tokens / (self.writes()? - writes));
        println!("{name:10} {rate:8.0} {share:18.2} {:21.0} {batched:15.2}", tokens / used);
        Ok(())
    }

    /// The gateway's calls that write. Tokens that arrive together share one, which makes them cheaper.
    fn writes(&self) -> Result<f64> {
        let counts = std::fs::read_to_string(format!("/proc/{}/io", self.pid))?;
        Ok(counts.lines().find_map(|line| line.strip_prefix("syscw: ")).context("no count of writes")?.parse()?)
    }

    /// The gateway's time in user and in kernel mode.
    fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid))?;
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }
}

/// The median and the 99th percentile, in milliseconds.
fn quantiles(mut times: Vec<Duration>) -> [f64; 2] {
    times.drain(..WARM_UP);
    times.sort();
    [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3)
}
