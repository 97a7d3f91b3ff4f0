//! The handler that takes a request from its body to its response, which is the same for every protocol.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, Sleep, sleep};

use super::events::Events;
use super::fields::{Fields, read_body};
use super::on_demand;
use super::quota::Quota;
use super::reply::{self, Chunk, Reply};
use super::request::Request;
use crate::chat::Model;
use crate::cluster::{Cluster, RequestTracker, ServedModel, Tenant};
use crate::error::{ApiError, Result};
use crate::offload::offload;

/// Work up to these sizes takes well under a millisecond, and is done in place.
pub const SMALL_BODY_BYTES: usize = 1024;
const SMALL_REPLY_CHUNKS: usize = 32;

/// What every reply says of itself.
pub struct ReplyInfo {
    /// Unique. Each protocol puts a prefix before it.
    pub id: String,
    /// In seconds since 1970.
    pub created: i64,
    pub model: Arc<Model>,
    pub prompt_tokens: usize,
}

/// Writes a reply in one protocol. Unstreamed, it gets `gather` for each chunk and then `whole`. Streamed, it gets
/// `open`, `write` for each chunk, and then `close` or `fail`.
pub trait Writer: Send + 'static {
    /// How the client wants the reply written.
    type Options: Send + 'static;

    /// Whether a stream reports a prompt that is too long in an event, and not as a status.
    const STREAMS_OVERFLOW: bool = false;

    fn new(options: Self::Options, info: ReplyInfo) -> Self;
    fn gather(&mut self, chunk: Chunk);
    fn whole(self, body: &mut Events);
    fn open(&mut self, events: &mut Events);
    fn write(&mut self, chunk: Chunk, events: &mut Events);
    fn keep_alive(&mut self, events: &mut Events);
    fn close(&mut self, events: &mut Events);
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

fn open_body(body: &[u8]) -> Result<Fields> {
    let fields = Fields::parse(body)?;
    super::misspelt::refuse(&fields)?;
    Ok(fields)
}

/// Reads a body and works on it, off the threads that carry tokens. `work` also gets the tenant.
pub async fn with_fields<T: Send + 'static>(
    Tenant(tenant): Tenant,
    body: Body,
    work: impl FnOnce(&mut Fields, &str) -> Result<T> + Send + 'static,
) -> Result<T> {
    let body = read_body(body).await?;
    let permit = Quota::of(&tenant).admit(body.len()).await?;
    permit.run(true, move || work(&mut open_body(&body)?, &tenant)).await?
}

type Parse<W> = fn(&mut Fields) -> Result<(Request, <W as Writer>::Options)>;

/// The route that generates, for one protocol.
pub fn generate_route<W: Writer>(parse: Parse<W>) -> MethodRouter<Arc<Cluster>> {
    post(move |State(cluster), tracker: RequestTracker, body| async move {
        respond::<W>(cluster, &tracker, body, parse).await.inspect_err(|error| tracker.fail(error))
    })
}

async fn respond<W: Writer>(
    cluster: Arc<Cluster>,
    tracker: &RequestTracker,
    body: Body,
    parse: Parse<W>,
) -> Result<Response> {
    let body = read_body(body).await?;
    let permit = Quota::of(tracker.tenant()).admit(body.len()).await?;
    let (large, bytes) = (body.len() > SMALL_BODY_BYTES, body.clone());
    let (request, options) = permit.run(large, move || parse(&mut open_body(&bytes)?)).await??;
    let (name, streamed) = (request.model.as_deref(), request.stream);
    if let Some(waiting) = on_demand::lease_or_queue(&cluster, tracker, name, request.hosted_names).await? {
        // It waits as bytes, and with no permit: the requests that it waits for may need one.
        drop((request, options, permit));
        let again = respond_again::<W>(cluster.clone(), tracker.clone(), body.into(), parse);
        return on_demand::respond_once_loaded(cluster, tracker.clone(), waiting, streamed, again).await;
    }
    cluster.await_metadata(request.model.as_deref()).await;
    let served = find_model(request.model.as_deref(), request.hosted_names, |name| cluster.view().ready(name))?;
    tracker.chose_model(&served.model.name);
    let (shared, tenant) = (cluster.clone(), tracker.tenant().to_owned());
    let (model, slow) = (served.model.clone(), large || request.may_be_slow());
    let job = permit.run(slow, move || request.prepare(served, &shared.config, &tenant)).await?;
    // Until here, the body's share of the room for uploads has stood for what was parsed from it.
    drop((permit, body));

    let prompt_tokens = job.as_ref().map_or(0, |job| job.work.prompt.len());
    let info = ReplyInfo { id: tracker.reply_id(), created: chrono::Utc::now().timestamp(), model, prompt_tokens };
    let mut writer = W::new(options, info);
    let started = async { reply::start(&cluster, tracker, job?).await };
    let mut reply = match started.await {
        Err(error) if streamed && W::STREAMS_OVERFLOW && error.is_overflow() => {
            tracker.fail(&error);
            stream::iter([Err(error)]).boxed()
        }
        started => started?,
    };
    if streamed {
        return Ok(stream_reply(reply, writer, cluster.config.stream_keep_alive));
    }
    let mut chunks = 0;
    while let Some(chunk) = reply.try_next().await? {
        writer.gather(chunk);
        chunks += 1;
    }
    offload(large || chunks > SMALL_REPLY_CHUNKS, move || {
        let mut body = Events::default();
        writer.whole(&mut body);
        body.into_json_response()
    })
    .await
}

fn respond_again<W: Writer>(
    cluster: Arc<Cluster>,
    tracker: RequestTracker,
    body: Body,
    parse: Parse<W>,
) -> BoxFuture<'static, Result<Response>> {
    Box::pin(async move { respond::<W>(cluster, &tracker, body, parse).await })
}

/// Looks up the model of this name or, if there is none and `hosted_names` allows it, the default one.
pub fn find_model(
    name: Option<&str>,
    hosted_names: bool,
    look_up: impl Fn(Option<&str>) -> Result<ServedModel>,
) -> Result<ServedModel> {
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
pub fn is_hosted(name: &str) -> bool {
    let reasoner = name.strip_prefix('o').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    reasoner
        || ["claude-", "gpt-", "codex-"].iter().any(|family| name.starts_with(family)) && !name.starts_with("gpt-oss")
}

/// The response owns the reply, so a client that hangs up cancels it.
fn stream_reply<W: Writer>(reply: Reply, mut writer: W, keep_alive_interval: Duration) -> Response {
    let mut opening = Events::default();
    writer.open(&mut opening);
    let streaming =
        Box::new(Streaming { reply, writer, keep_alive_interval, silence: Box::pin(sleep(keep_alive_interval)) });
    let rest = stream::unfold(Some(streaming), async |streaming| streaming?.next().await);
    event_stream(Body::from_stream(stream::iter([opening]).chain(rest).flat_map(Events::into_stream)))
}

pub fn event_stream(body: Body) -> Response {
    // The last header stops nginx from collecting the stream.
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}

struct Streaming<W> {
    reply: Reply,
    writer: W,
    keep_alive_interval: Duration,
    /// Runs on while tokens are generated that yield nothing to send, as those of an unfinished call do.
    silence: Pin<Box<Sleep>>,
}

impl<W: Writer> Streaming<W> {
    /// The next events, and itself unless they are the last.
    async fn next(mut self: Box<Self>) -> Option<(Events, Option<Box<Self>>)> {
        let mut events = Events::default();
        while events.is_empty() {
            let next = tokio::select! {
                biased;
                next = self.reply.next() => next,
                () = &mut self.silence => {
                    self.writer.keep_alive(&mut events);
                    break;
                }
            };
            match next {
                Some(Ok(chunk)) => self.writer.write(chunk, &mut events),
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
        self.silence.as_mut().reset(Instant::now() + self.keep_alive_interval);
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
