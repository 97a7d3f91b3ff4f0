//! A request's way from its body to its response, which is the same for every protocol.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, Sleep, sleep};

use crate::caller::Caller;
use crate::cluster::{Cluster, Served};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, read_body};
use crate::model::Model;
use crate::offload::offload;
use crate::reply::{self, Part, Reply};
use crate::request::Request;

/// Work up to these sizes takes well under a millisecond, and is done in place.
const SMALL_BODY_BYTES: usize = 1024;
const SMALL_PART_TOKENS: usize = 32;

/// Bounds the requests that wait to be tokenized.
static PREPARING: Semaphore = Semaphore::const_new(1024);

/// What every reply says of itself.
pub struct Head {
    /// Unique. Each protocol puts a prefix before it.
    pub id: String,
    /// In seconds since 1970.
    pub created: i64,
    pub model: Arc<Model>,
    pub prompt_tokens: usize,
}

/// Writes a reply in one protocol: either whole, or from `open` through each part to `close` or `fail`.
pub trait Writer: Send + 'static {
    /// How the client wants the reply written.
    type Shape: Send + 'static;

    fn new(shape: Self::Shape, head: Head) -> Self;
    fn whole(self, parts: Vec<Part>) -> Value;
    fn open(&mut self, events: &mut Events);
    fn write(&mut self, part: Part, events: &mut Events);
    fn keep_alive(&mut self, events: &mut Events);
    fn close(&mut self, events: &mut Events);
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// Server-sent events that are ready to go out.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    pub fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    /// JSON has no line break in it, so it cannot end an event.
    pub fn json(&mut self, value: &Value) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("writing to memory succeeds");
        self
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: &Value) {
        self.raw("event: ").raw(data["type"].as_str().unwrap_or_default()).raw("\ndata: ").json(data).raw("\n\n");
    }
}

/// Reads a body and works on it, off the threads that carry tokens.
pub async fn with_fields<T: Send + 'static>(
    body: Body,
    work: impl FnOnce(&mut Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let body = read_body(body).await?;
    let _place = PREPARING.try_acquire().map_err(|_| ApiError::QueueFull)?;
    offload(true, move || work(&mut Fields::parse(&body)?)).await?
}

type Parse<W> = fn(&mut Fields) -> Result<(Request, <W as Writer>::Shape)>;

/// The route that generates, for one protocol.
pub fn answer<W: Writer>(parse: Parse<W>) -> MethodRouter<Arc<Cluster>> {
    post(move |State(cluster), caller: Caller, body| async move {
        respond::<W>(cluster, &caller, body, parse).await.inspect_err(|error| caller.fail(error))
    })
}

async fn respond<W: Writer>(cluster: Arc<Cluster>, caller: &Caller, body: Body, parse: Parse<W>) -> Result<Response> {
    let body = read_body(body).await?;
    let place = PREPARING.try_acquire().map_err(|_| ApiError::QueueFull)?;
    let large = body.len() > SMALL_BODY_BYTES;
    let (request, shape) = offload(large, move || parse(&mut Fields::parse(&body)?)).await??;
    cluster.await_card(request.model.as_deref()).await;
    let served = find_model(request.model.as_deref(), request.hosted_names, |name| cluster.view().ready(name))?;
    caller.chose_model(&served.model.name);
    let (streamed, scored, default_max_tokens) =
        (request.stream, request.logprobs.is_some(), cluster.config.max_output_tokens);
    let cache_scope = request.cache_salt.scope(if cluster.config.share_prefix_cache { "" } else { caller.tenant() });
    let mut job =
        offload(large || request.may_need_grammar(), move || request.prepare(served, default_max_tokens)).await??;
    job.work.cache_scope = cache_scope;
    drop(place);

    let (id, created) = (caller.reply_id(), chrono::Utc::now().timestamp());
    let writer = W::new(shape, Head { id, created, model: job.model.clone(), prompt_tokens: job.work.prompt.len() });
    let reply = reply::start(&cluster, caller, job).await?;
    if streamed {
        return Ok(stream_reply(reply, writer, cluster.config.stream_keep_alive));
    }
    let parts: Vec<_> = reply.try_collect().await?;
    let large = parts.len() > SMALL_PART_TOKENS || scored && parts.iter().any(is_large);
    let json = offload(large, move || writer.whole(parts).to_string()).await?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

/// Looks up the model of this name or, if there is none and `hosted_names` allows it, the default one.
pub fn find_model(
    name: Option<&str>,
    hosted_names: bool,
    look_up: impl Fn(Option<&str>) -> Result<Served>,
) -> Result<Served> {
    match look_up(name) {
        Err(ApiError::UnknownModel { .. } | ApiError::UnknownModelYet { .. })
            if hosted_names && name.is_some_and(is_hosted) =>
        {
            look_up(None)
        }
        found => found,
    }
}

/// Whether only Anthropic or OpenAI has a model of this name, so that the caller cannot be expecting it here.
fn is_hosted(name: &str) -> bool {
    let reasoner = name.strip_prefix('o').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    reasoner
        || ["claude-", "gpt-", "codex-"].iter().any(|family| name.starts_with(family)) && !name.starts_with("gpt-oss")
}

fn is_large(part: &Part) -> bool {
    part.echoed.len() > SMALL_PART_TOKENS
}

/// The response owns the reply, so a client that hangs up cancels it.
fn stream_reply<W: Writer>(reply: Reply, mut writer: W, patience: Duration) -> Response {
    let mut opening = Events::default();
    writer.open(&mut opening);
    let streaming = Box::new(Streaming { reply, writer, patience, silence: Box::pin(sleep(patience)) });
    let rest = stream::unfold(Some(streaming), async |streaming| streaming?.next().await);
    let events = stream::iter((!opening.0.is_empty()).then_some(opening)).chain(rest);
    // The last header stops nginx from collecting the stream.
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events.map(|events| Ok::<_, Infallible>(events.0)))).into_response()
}

struct Streaming<W> {
    reply: Reply,
    writer: W,
    patience: Duration,
    /// Runs on while tokens are drawn that yield nothing to send, as those of an unfinished call do.
    silence: Pin<Box<Sleep>>,
}

impl<W: Writer> Streaming<W> {
    /// The next events, and itself unless they are the last.
    async fn next(mut self: Box<Self>) -> Option<(Events, Option<Box<Self>>)> {
        // Room for one token's event.
        let mut events = Events(Vec::with_capacity(512));
        while events.0.is_empty() {
            let next = tokio::select! {
                biased;
                next = self.reply.next() => next,
                () = &mut self.silence => {
                    self.writer.keep_alive(&mut events);
                    break;
                }
            };
            match next {
                Some(Ok(part)) if is_large(&part) => {
                    let write = move || {
                        self.writer.write(part, &mut events);
                        (self, events)
                    };
                    (self, events) = offload(true, write).await.ok()?;
                }
                Some(Ok(part)) => self.writer.write(part, &mut events),
                Some(Err(error)) => {
                    self.writer.fail(&error, &mut events);
                    return Some((events, None));
                }
                None => {
                    self.writer.close(&mut events);
                    return Some((events, None));
                }
            }
        }
        self.silence.as_mut().reset(Instant::now() + self.patience);
        Some((events, Some(self)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_models_are_not_taken_for_hosted_ones() {
        for name in ["claude-opus-4-5", "gpt-5.1-codex", "codex-mini-latest", "o3", "o4-mini"] {
            assert!(is_hosted(name), "{name}");
        }
        for name in ["gpt-oss-20b", "olmoe", "openai/gpt-oss-120b", "gpt2", "Qwen3-30B-A3B", "o"] {
            assert!(!is_hosted(name), "{name}");
        }
    }
}
