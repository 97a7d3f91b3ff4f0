//! The hub's HTTP API, with timeouts and retries.
//!
//! Files come over plain HTTP, as with `HF_HUB_DISABLE_XET`. No message quotes a URL or a reply's text, since links are
//! signed and a server may echo a request's headers.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs,
    ops::Range,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{
    Client, Method, Response, StatusCode, Url,
    header::{self, AsHeaderName, HeaderValue},
    redirect,
};
use serde::Deserialize;
use spillway_checkpoint::{GgufModel, is_adapter};
use tokio::time::{sleep, timeout};

use crate::{HubId, MAX_PAUSE, PARALLEL_FILES, Unavailable, blob, cache, gguf_tag, status::StatusReporter, variables};

/// Seconds before each retry, as in `huggingface_hub`.
const BACKOFF: [u64; 5] = [1, 2, 4, 8, 8];
/// A hub that has never answered is more likely misnamed or out of reach than busy.
const RETRIES_BEFORE_CONTACT: usize = 2;
/// Twice the window of the hub's rate limits.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 20;
/// The hub's CDN does not send more than 50 GB in one reply.
const MAX_RANGE: u64 = 16 << 30;
const MAX_LISTING: usize = 64 << 20;
/// On a redirect to the CDN these describe the file, whose own ETag there is of another kind.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";
const REMEDY: &str = "wait for the hub, or check the network, the proxy and HF_ENDPOINT";

pub struct Hub<'a> {
    pub id: HubId<'a>,
    pub reporter: &'a StatusReporter,
    client: Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    metadata_timeout: Duration,
    download_timeout: Duration,
    has_answered: Cell<bool>,
    retries: bool,
}

/// A commit, and the names of its files.
pub struct Revision {
    pub commit: String,
    names: BTreeSet<String>,
}

impl Revision {
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn small_files(&self) -> Vec<String> {
        cache::small_files(&self.names)
    }

    pub fn mmproj(&self, model: &GgufModel) -> Option<String> {
        spillway_checkpoint::choose_mmproj(self.names.iter().map(String::as_str), model).map(String::from)
    }

    /// The GGUF model that an id means, or `None` if it means the repository as a folder.
    pub fn gguf(&self, id: HubId) -> Result<Option<GgufModel>> {
        if id.tag.is_none() && cache::WEIGHT_ENTRY_FILES.into_iter().any(|name| self.has(name)) {
            return Ok(None);
        }
        let models = GgufModel::among(self.names.iter().map(String::as_str));
        if id.tag.is_none() && models.is_empty() {
            let has_adapter = self.names.iter().any(|name| is_adapter(name));
            ensure!(!has_adapter, "it is an adapter, not a model; merge it into its base model first");
            bail!("it has no safetensors weights and no GGUF model");
        }
        gguf_tag::choose(&models, id.tag).map(|model| Some(model.clone())).map_err(|why| anyhow!("it {why}"))
    }
}

/// A file on the hub. Its name and its ETag are safe to join to a path.
pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    pub etag: String,
    url: Url,
}

impl<'a> Hub<'a> {
    pub fn new(id: HubId<'a>, reporter: &'a StatusReporter) -> Result<Self> {
        let endpoint = Url::parse(variables::text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co")).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let client = Client::builder().user_agent(concat!("spillway/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            id,
            reporter,
            client: client.redirect(redirect::Policy::none()).build().context("cannot use the hub")?,
            endpoint: endpoint.context("HF_ENDPOINT must be a URL that starts with https:// or http://")?,
            authorization: authorization()?,
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT")?,
            has_answered: Cell::new(false),
            retries: true,
        })
    }

    /// For a question that can go unanswered.
    pub fn without_retries(self) -> Self {
        Self { retries: false, ..self }
    }

    /// `name` is a branch or a commit.
    pub async fn revision(&self, name: &str) -> Result<Revision> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = self.url(["api", "models", self.id.owner, self.id.name, "revision", name]);
        let attempt = async || {
            let (mut response, mut json) =
                (self.send(Method::GET, &url, None, self.metadata_timeout).await?, Vec::new());
            while let Some(chunk) = next_chunk(&mut response, self.metadata_timeout).await? {
                json.extend_from_slice(&chunk);
                ensure!(json.len() <= MAX_LISTING, "its list of files is over the limit of {} MiB", MAX_LISTING >> 20);
            }
            serde_json::from_slice(&json).map_err(|_| transient(format!("{} sent no list of files", host(&url))))
        };
        let Info { sha, siblings } = self.retry(&self.id.to_string(), attempt).await?;
        ensure!(cache::is_file_name(&sha), "the hub gives {sha:?} as its commit");
        Ok(Revision { commit: sha, names: siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    /// Asks for the size and the ETag of each file.
    pub async fn files(&self, revision: &Revision, names: &[String]) -> Result<Vec<RemoteFile>> {
        for name in names {
            ensure!(cache::stays_inside(name), "{name:?} lies outside the model's folder");
            ensure!(revision.has(name), "it lacks the shard {name}");
        }
        let files = stream::iter(names).map(|name| self.file(revision, name));
        files.buffered(PARALLEL_FILES).try_collect().await
    }

    async fn file(&self, revision: &Revision, name: &str) -> Result<RemoteFile> {
        let start = [self.id.owner, self.id.name, "resolve", &revision.commit];
        let url = self.url(start.into_iter().chain(name.split('/')));
        let attempt = async || {
            let response = self.send(Method::HEAD, &url, None, self.metadata_timeout).await?;
            let size = text(&response, LINKED_SIZE).or(text(&response, header::CONTENT_LENGTH));
            let etag = text(&response, LINKED_ETAG).or(text(&response, header::ETAG));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
            let described = size.and_then(|size| size.parse().ok()).zip(etag);
            described.ok_or_else(|| transient(format!("{} gave no size or no ETag", host(response.url()))))
        };
        let (size, etag) = self.retry(name, attempt).await.with_context(|| name.to_owned())?;
        ensure!(cache::is_file_name(&etag), "{name} has the ETag {etag:?}, which cannot name a file in the cache");
        Ok(RemoteFile { name: name.into(), size, etag, url })
    }

    /// Part of a file, in memory. If that is all of it, it is held against its hash.
    pub async fn read(&self, file: &RemoteFile, range: Range<u64>) -> Result<Vec<u8>> {
        let attempt = async || {
            let (mut body, mut bytes) = (self.body(file, range.clone()), Vec::new());
            while let Some(chunk) = body.next().await? {
                bytes.extend_from_slice(&chunk);
            }
            let is_whole = range == (0..file.size);
            if is_whole && blob::hash_matches(&bytes[..], file.size, &file.etag)? == Some(false) {
                return Err(wrong_hash());
            }
            Ok(bytes)
        };
        self.retry(&file.name, attempt).await.with_context(|| file.name.clone())
    }

    pub fn body<'b>(&'b self, file: &'b RemoteFile, wanted: Range<u64>) -> Body<'b> {
        Body { hub: self, file, wanted, reply: None }
    }

    async fn retry<T>(&self, what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => self.back_off(what, error, failures).await?,
            }
            failures += 1;
        }
    }

    /// Waits until it is time to try again. Gives the error back if it is not transient, or has come too often.
    pub async fn back_off(&self, what: &str, error: Error, earlier_failures: usize) -> Result<()> {
        let retries = if self.has_answered.get() { BACKOFF.len() } else { RETRIES_BEFORE_CONTACT };
        let may_retry = |failure: &&Unavailable| self.retries && !failure.starts_over && earlier_failures < retries;
        let Some(failure) = error.downcast_ref::<Unavailable>().filter(may_retry) else {
            return Err(error);
        };
        let pause = failure.retry_after.unwrap_or(Duration::from_secs(BACKOFF[earlier_failures]));
        let message = format!("{what}: {failure}; trying again in {} s", pause.as_secs());
        if self.has_answered.get() {
            tracing::warn!("{message}");
        }
        if pause > MAX_PAUSE && self.reporter.has_failed() {
            // An earlier failure must not hide what is being waited for.
            self.reporter.fail(Unavailable { reason: message, ..failure.clone() });
        } else {
            self.reporter.delay(message);
        }
        sleep(pause).await;
        Ok(())
    }

    fn url<'b>(&self, path: impl IntoIterator<Item = &'b str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url
    }

    /// One request, to a successful reply. Redirects are followed here, so that at each hop the token goes only to the
    /// endpoint's own origin.
    async fn send(&self, method: Method, url: &Url, range: Option<Range<u64>>, limit: Duration) -> Result<Response> {
        let (mut url, mut linked_etag) = (url.clone(), None);
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone());
            request = request.header(header::ACCEPT_ENCODING, "identity");
            if let Some(range) = &range {
                request = request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            let is_hub = url.origin() == self.endpoint.origin();
            // A name and password in `HF_ENDPOINT` take the same header.
            if let Some(value) = self.authorization.as_ref().filter(|_| is_hub && url.username().is_empty()) {
                request = request.header(header::AUTHORIZATION, value);
            }
            let sent = within(limit, request.send()).await;
            let mut response = sent.map_err(|why| transient(format!("{} cannot be reached: {why}", host(&url))))?;
            self.has_answered.set(true);
            let status = response.status();
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(&response));
            }
            linked_etag = response.headers().get(LINKED_ETAG).cloned().or(linked_etag);
            let is_described =
                method == Method::HEAD && linked_etag.is_some() && text(&response, LINKED_SIZE).is_some();
            if status.is_success() || is_described {
                if let Some(etag) = linked_etag {
                    response.headers_mut().insert(LINKED_ETAG, etag);
                }
                return Ok(response);
            }
            let next = text(&response, header::LOCATION).and_then(|location| url.join(location).ok());
            url = next.ok_or_else(|| transient(format!("{} redirects to nowhere", host(&url))))?;
        }
        Err(transient(format!("{} redirects more than {MAX_REDIRECTS} times", host(&url))))
    }

    /// A mistake in the command if the hub says that the model is not to be had, and otherwise transient.
    fn refusal(&self, response: &Response) -> Error {
        let (status, code) = (response.status(), text(response, "x-error-code"));
        let answer = format!("{} answered {status}", host(response.url()));
        let is_denial = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND].contains(&status);
        let path = response.url().path();
        let wants_token = status == StatusCode::UNAUTHORIZED && path.contains("/resolve/");
        // Any other denial of a file that the hub lists is from a link that has expired, or a cache that lags.
        let is_of_model = path.contains("/api/models/") || wants_token;
        let token = if self.authorization.is_some() { "another HF_TOKEN" } else { "HF_TOKEN" };
        if code == Some("GatedRepo") {
            anyhow!("the model is gated: ask for access on its page, and set {token} to a token of that account")
        } else if is_denial && is_of_model {
            anyhow!("no such model is a folder here or public on the hub ({answer}); a private one needs {token}")
        } else if matches!(code, Some("RevisionNotFound" | "RepoNotFound")) {
            let reason = format!("the hub has dropped the commit that was being fetched ({answer})");
            Unavailable { starts_over: true, ..Unavailable::new(reason, "try again, which fetches the main branch") }
                .into()
        } else {
            let retry_after = retry_after(response);
            let asks = retry_after.map(|pause| format!(", and asks for a pause of {} s", pause.as_secs()));
            Unavailable { retry_after, ..Unavailable::new(answer + &asks.unwrap_or_default(), REMEDY) }.into()
        }
    }
}

/// The bytes of a range of a file, as they arrive. Each request starts at the hub, and so gets a fresh link.
pub struct Body<'a> {
    hub: &'a Hub<'a>,
    file: &'a RemoteFile,
    /// What has yet to be handed out.
    wanted: Range<u64>,
    /// With the part of the file that it has yet to bring.
    reply: Option<(Response, Range<u64>)>,
}

impl Body<'_> {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.wanted.is_empty() {
            let (mut response, coming) = match self.reply.take().filter(|(_, coming)| !coming.is_empty()) {
                Some(reply) => reply,
                None => self.request().await?,
            };
            let chunk = next_chunk(&mut response, self.hub.download_timeout).await?;
            let chunk = chunk.ok_or_else(|| transient(format!("{} ended its reply early", host(response.url()))))?;
            let end = coming.start + chunk.len() as u64;
            self.reply = Some((response, end..coming.end));
            // A server that ignores the range starts before it, and is hung up on after it.
            if end > self.wanted.start {
                let useful = self.wanted.start..end.min(self.wanted.end);
                self.wanted.start = useful.end;
                return Ok(Some(
                    chunk.slice((useful.start - coming.start) as usize..(useful.end - coming.start) as usize),
                ));
            }
        }
        Ok(None)
    }

    /// The reply brings at least the first byte that is wanted.
    async fn request(&self) -> Result<(Response, Range<u64>)> {
        let Self { hub, file, wanted, .. } = self;
        let range = wanted.start..wanted.end.min(wanted.start.saturating_add(MAX_RANGE));
        let range = Some(range).filter(|range| *range != (0..file.size));
        let response = hub.send(Method::GET, &file.url, range, hub.download_timeout).await?;
        let coming = match response.status() {
            StatusCode::PARTIAL_CONTENT => text(&response, header::CONTENT_RANGE).and_then(|it| span(it, file.size)),
            StatusCode::OK => {
                response.content_length().is_none_or(|length| length == file.size).then_some(0..file.size)
            }
            _ => None,
        };
        match coming.filter(|coming| coming.contains(&wanted.start)) {
            Some(coming) => Ok((response, coming)),
            None => Err(transient(format!("{} sent something other than the file", host(response.url())))),
        }
    }
}

/// The range in a `Content-Range`, if it is of a file of this size.
fn span(content_range: &str, size: u64) -> Option<Range<u64>> {
    let (range, total) = content_range.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
    (last < size && (total == "*" || total.parse() == Ok(size))).then(|| first..last + 1)
}

fn transient(reason: String) -> Error {
    Unavailable::new(reason, REMEDY).into()
}

pub fn wrong_hash() -> Error {
    transient("what arrived does not match the hub's checksum".into())
}

async fn next_chunk(response: &mut Response, limit: Duration) -> Result<Option<Bytes>> {
    let chunk = within(limit, response.chunk()).await;
    chunk.map_err(|why| transient(format!("the reply of {} broke off: {why}", host(response.url()))))
}

async fn within<T>(limit: Duration, work: impl Future<Output = reqwest::Result<T>>) -> Result<T, String> {
    let outcome = timeout(limit, work).await.map_err(|_| format!("timed out after {} s", limit.as_secs_f32()))?;
    outcome.map_err(|error| anyhow!(error.without_url()).root_cause().to_string())
}

fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn text(response: &Response, name: impl AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn retry_after(response: &Response) -> Option<Duration> {
    let rate_limit = text(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    requested_pause(text(response, header::RETRY_AFTER), rate_limit, SystemTime::now())
}

/// The longer of `Retry-After`, in seconds or as a date, and the reset of a spent `RateLimit` such as `"api";r=0;t=55`.
fn requested_pause(retry_after: Option<&str>, rate_limit: Option<&str>, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text: &str| httpdate::parse_http_date(text).ok()?.duration_since(now).ok();
    let fields = || rate_limit.unwrap_or_default().split(';').map(str::trim);
    let reset =
        fields().find_map(|field| seconds(field.strip_prefix("t=")?)).filter(|_| fields().any(|it| it == "r=0"));
    let pause = retry_after.and_then(|text| seconds(text).or_else(|| until(text))).max(reset)?;
    // The headers round to whole seconds, perhaps down.
    Some(pause.min(MAX_RETRY_AFTER) + Duration::from_secs(1))
}

/// From the variables, or else from the file that `hf auth login` writes.
fn authorization() -> Result<Option<HeaderValue>> {
    let stored = || {
        let path = variables::path("HF_TOKEN_PATH").or_else(|| Some(variables::home()?.join("token")))?;
        fs::read_to_string(path).ok()
    };
    let token = variables::text("HF_TOKEN").or_else(|| variables::text("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    let token = token.unwrap_or_default().replace(['\r', '\n', '\u{feff}'], "");
    if token.trim().is_empty() || variables::is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let Ok(mut value) = HeaderValue::from_str(&format!("Bearer {}", token.trim())) else {
        bail!("HF_TOKEN, or the token that `hf auth login` stored, holds a control character");
    };
    value.set_sensitive(true);
    Ok(Some(value))
}

fn seconds(variable: &str) -> Result<Duration> {
    let Some(text) = variables::text(variable) else { return Ok(DEFAULT_TIMEOUT) };
    let given = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let given = given.with_context(|| format!("{variable} must be a number of seconds, not {text:?}"))?;
    Ok(if given.is_zero() { DEFAULT_TIMEOUT } else { given })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_hub_says_how_long_to_wait() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        for (retry_after, rate_limit, seconds) in [
            (Some("3"), None, Some(4)),
            (Some("Sun, 06 Nov 1994 08:50:07 GMT"), None, Some(31)),
            (Some("3"), Some("\"api\";r=0;t=55"), Some(56)),
            (None, Some("\"api\";r=9;t=55"), None),
            (Some("18446744073709551615"), None, Some(601)),
            (Some("soon"), None, None),
        ] {
            assert_eq!(requested_pause(retry_after, rate_limit, now), seconds.map(Duration::from_secs));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_content_range_counts_only_within_its_file([first, last, total, size] in [0..9u64, 0..9, 0..9, 0..9]) {
            let expected = (total == size && last < size).then_some(first..last + 1);
            prop_assert_eq!(span(&format!("bytes {first}-{last}/{total}"), size), expected);
            prop_assert_eq!(span(&format!("bytes {first}-{}/*", u64::MAX), size), None);
        }
    }
}
