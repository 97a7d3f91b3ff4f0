//! A worker that computes nothing: a request's first token comes at once, and one more with each step.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use spillway_proto::change::Kind as Change;
use spillway_proto::worker_link_client::WorkerLinkClient;
use spillway_proto::worker_message::Kind;
use spillway_proto::{
    Admit, Capacity, Finish, FinishReason, Health, ModelMetadata, Report, Request, Token, Update, WorkerMessage,
    WorkerStatus,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

const PAGES: u32 = 1 << 24;
const TEMPLATE: &str = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}\n{% endfor %}<|assistant|>\n";

pub struct Script {
    metadata: ModelMetadata,
    /// Tokens that are each a space and a word. Every reply goes through them in order.
    pub words: Vec<(u32, String)>,
}

impl Script {
    pub fn new(tokenizer_json: Vec<u8>) -> Result<Self> {
        let tokenizer: Value = serde_json::from_slice(&tokenizer_json)?;
        let vocab = tokenizer["model"]["vocab"].as_object().context("it is no BPE tokenizer")?;
        let word = |(text, id): (&String, &Value)| {
            let word = text.strip_prefix(['Ġ', '▁'])?;
            let plain = word.len() > 3 && word.bytes().all(|byte| byte.is_ascii_lowercase());
            plain.then_some((id.as_u64()? as u32, format!(" {word}")))
        };
        let words: Vec<_> = vocab.iter().filter_map(word).collect();
        ensure!(words.len() > 1, "it has no tokens that are words");
        let vocab_size = (vocab.len() + tokenizer["added_tokens"].as_array().map_or(0, Vec::len)) as u32;
        let (name, chat_template) = ("scripted".into(), Some(TEMPLATE.into()));
        Ok(Self {
            metadata: ModelMetadata { name, tokenizer_json, chat_template, vocab_size, ..Default::default() },
            words,
        })
    }

    /// Serves until the scheduler is gone, and keeps `last` at the newest request.
    pub async fn play(&self, scheduler: Channel, step: Duration, last: &watch::Sender<Request>) -> Result<()> {
        let (outbox, messages) = mpsc::unbounded_channel();
        let send = |kind| outbox.send(WorkerMessage { kind: Some(kind) }).context("the scheduler is gone");
        let context = 1 << 16;
        let capacity = Capacity {
            pages: PAGES,
            page_tokens: 64,
            max_running: 4096,
            max_prefill_tokens: context,
            max_model_len: context,
        };
        let status = WorkerStatus { id: "scripted".into(), capacity: Some(capacity), ..Default::default() };
        send(Kind::Status(WorkerStatus { health: Health::Loading.into(), ..status.clone() }))?;
        for chunk in self.metadata.chunks() {
            send(Kind::MetadataChunk(chunk))?;
        }
        send(Kind::Status(WorkerStatus { health: Health::Ok.into(), ..status }))?;
        let changes = WorkerLinkClient::new(scheduler).attach(UnboundedReceiverStream::new(messages)).await?;
        let (mut changes, mut steps) = (changes.into_inner(), tokio::time::interval(step));
        // A step that is made up for at once would let the gateway send two tokens for the price of one.
        steps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        let (mut batch, mut last_change) = (BTreeMap::new(), 0);
        loop {
            let mut updates = Vec::new();
            tokio::select! {
                change = changes.message() => {
                    let change = change?.context("the scheduler closed the stream")?;
                    last_change = change.number;
                    match change.kind {
                        Some(Change::Admit(Admit { request_id, attempt, request: Some(request), .. })) => {
                            let mut running = Running { request_id, attempt, drawn: 0, limit: request.max_tokens };
                            last.send_replace(request);
                            updates.push(self.draw(&mut running));
                            batch.insert(request_id, running);
                        }
                        Some(Change::Cancel(cancel)) => drop(batch.remove(&cancel.request_id)),
                        _ => {}
                    }
                }
                _ = steps.tick(), if !batch.is_empty() => updates.extend(batch.values_mut().map(|one| self.draw(one))),
            }
            batch.retain(|_, running| running.drawn < running.limit);
            send(Kind::Report(Report { last_change, free_pages: PAGES, updates, ..Default::default() }))?;
        }
    }

    fn draw(&self, running: &mut Running) -> Update {
        let Running { request_id, attempt, drawn: index, limit } = *running;
        running.drawn += 1;
        let tokens = vec![Token { index, id: self.words[index as usize % self.words.len()].0, ..Default::default() }];
        let finish = (running.drawn == limit).then(|| Finish::new(FinishReason::Length, ""));
        Update { request_id, attempt, tokens, finish, ..Default::default() }
    }
}

struct Running {
    request_id: u64,
    attempt: u32,
    drawn: u32,
    limit: u32,
}
