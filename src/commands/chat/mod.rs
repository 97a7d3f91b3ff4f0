//! `spillway chat`: talks to a server that is running, or to one that it starts.

mod conversation;
mod images;
mod prompt;
mod screen;

use std::{
    io::{self, IsTerminal, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use tokio::{signal::ctrl_c, time::sleep};

use crate::{
    args,
    common::{client::Client, net::bind, report::printable},
    supervisor::{Supervisor, Timeouts, local_cluster::launch},
};
use conversation::{Conversation, ReplyEnd};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1919);
const POLL: Duration = Duration::from_millis(100);
/// The gateway takes no larger body.
const MAX_INPUT: u64 = 8 << 20;

/// What the command line gives of the first message.
struct Opening {
    /// With any, it is the only one.
    text: Option<String>,
    images: Vec<serde_json::Value>,
}

pub async fn run(args: args::Chat, mut flags: args::Environment) -> Result<()> {
    let images = args.image.iter().map(|path| images::part(path)).collect::<Result<_>>()?;
    let message = Opening { text: only_message(&args.message)?, images };
    let client = |url| Client::new(url, args.api_key.clone());
    let model = match (&args.url, &args.model) {
        (None, Some(model)) => args::ModelFlags { model: model.clone(), served_model_name: None },
        (Some(url), name) => {
            let name = name.as_ref().map(|name| name.to_string_lossy().into_owned());
            return talk(&args, client(url.clone())?, name, message).await;
        }
        (None, None) => {
            let found = tokio::net::TcpStream::connect(DEFAULT_ADDRESS).await.is_ok();
            ensure!(found, "no server runs at {DEFAULT_ADDRESS}; name one with --url, or start one with --model");
            return talk(&args, client(DEFAULT_ADDRESS.into())?, None, message).await;
        }
    };
    // A line for each request would land in the middle of the conversation.
    for (_, level) in flags.iter_mut().filter(|(name, level)| name == "SPILLWAY_LOG_LEVEL" && level == "info") {
        *level = "warn".into();
    }
    let http = bind(args::LOOPBACK, 0)?;
    let client = client(http.local_addr()?.into())?;
    let mut supervisor = Supervisor::new(flags, Timeouts::default())?;
    supervisor.own_process_group = true;
    let outcome = async {
        or_interrupted(launch(&model, &args.device, (&args.engine, &args.split), http, &mut supervisor)).await?;
        talk(&args, client, None, message).await
    };
    let outcome = outcome.await;
    supervisor.stop().await;
    outcome
}

/// The words on the command line, and then all that is piped in. With neither, the chat is interactive.
fn only_message(words: &[String]) -> Result<Option<String>> {
    let mut piped = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin().take(MAX_INPUT + 1).read_to_end(&mut piped).context("cannot read standard input")?;
        ensure!(piped.len() as u64 <= MAX_INPUT, "standard input holds more than {} MiB", MAX_INPUT >> 20);
    } else if words.is_empty() {
        return Ok(None);
    }
    let piped = crate::os::decode_input(piped).context("standard input is not text in UTF-8")?;
    let (words, piped) = (words.join(" "), piped.trim_start_matches('\u{feff}').trim_end());
    let parts: Vec<_> = [words.as_str(), piped].into_iter().filter(|part| !part.trim().is_empty()).collect();
    ensure!(!parts.is_empty(), "there is no message: give one as an argument or on standard input");
    Ok(Some(parts.join("\n\n")))
}

async fn or_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        _ = ctrl_c() => Err(anyhow!("interrupted")),
        outcome = work => outcome,
    }
}

async fn talk(args: &args::Chat, client: Client, model: Option<String>, message: Opening) -> Result<()> {
    or_interrupted(wait(&client)).await?;
    let model = or_interrupted(choose_model(&client, model)).await?;
    let mut conversation = Conversation::new(client, model, args);
    conversation.images = message.images;
    match message.text {
        None => prompt::run(conversation).await,
        Some(message) => match conversation.ask(&message).await? {
            ReplyEnd::Stopped => bail!("interrupted"),
            ReplyEnd::Finished { .. } | ReplyEnd::OutputClosed => Ok(()),
        },
    }
}

#[derive(Deserialize)]
struct Health {
    status: String,
    reason: Option<String>,
    remedy: Option<String>,
    workers: Vec<Worker>,
}

#[derive(Deserialize)]
struct Worker {
    progress: Option<Progress>,
}

#[derive(Deserialize)]
struct Progress {
    stage: String,
}

/// Waits for as long as the server loads.
async fn wait(client: &Client) -> Result<()> {
    let mut shown = None;
    loop {
        let Health { status, reason, remedy, workers } = client.health().await?;
        let problem = reason.into_iter().chain(remedy).collect::<Vec<_>>().join("; ");
        match status.as_str() {
            "loading" => {}
            "ok" => return Ok(()),
            "degraded" => {
                screen::note(&format!("The server is degraded: {}", printable(&problem)));
                return Ok(());
            }
            status => bail!("the server is {status}: {problem}"),
        }
        let stage = workers.into_iter().find_map(|worker| worker.progress).map_or(problem, |progress| progress.stage);
        if io::stderr().is_terminal() && shown.as_ref() != Some(&stage) {
            screen::note(&format!("Loading: {}", printable(&stage)));
        }
        shown = Some(stage);
        sleep(POLL).await;
    }
}

async fn choose_model(client: &Client, wanted: Option<String>) -> Result<String> {
    let (_, list) = client.get("/v1/models").await?;
    let names: Vec<_> = list["data"].as_array().into_iter().flatten().filter_map(|it| it["id"].as_str()).collect();
    let Some(wanted) = wanted else { return Ok(names.first().context("the server lists no model")?.to_string()) };
    ensure!(names.contains(&wanted.as_str()), "the server has no model {wanted:?}; it has {}", names.join(", "));
    Ok(wanted)
}
