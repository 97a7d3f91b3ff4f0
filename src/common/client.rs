//! An HTTP client of the gateway, with server-sent events, for `bench`, `chat` and `serve`.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use reqwest::{Method, Response, StatusCode, header::CONTENT_TYPE, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::args::Url;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The gateway sends a comment every 15 s while it has no token, so only a dead one is silent for this long.
const STREAM_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Client {
    url: Url,
    api_key: Option<String>,
    http: reqwest::Client,
}

impl Client {
    /// Only `https` to another host goes through the proxy that `HTTPS_PROXY` or `ALL_PROXY` names. A proxy could not
    /// reach this machine's loopback, and in plain HTTP it would see the API key.
    pub fn new(url: Url, api_key: Option<String>) -> Result<Self> {
        // Each call has a connection of its own, as the gateway closes those that idle.
        let mut http =
            reqwest::Client::builder().http1_only().pool_max_idle_per_host(0).redirect(redirect::Policy::none());
        if !url.is_tls || spillway_proto::is_loopback(&url.authority) {
            http = http.no_proxy();
        }
        if !url.is_tls {
            // Loading the system's certificates takes time, and fails where there are none.
            http = http.tls_certs_only([]);
        }
        let http = http.build().map_err(root_cause).with_context(|| format!("cannot reach {url}"))?;
        Ok(Self { url, api_key, http })
    }

    pub async fn get(&self, path: &str) -> Result<(StatusCode, Value)> {
        let call = async { read_json(self.send(Method::GET, path, String::new()).await?).await };
        let reply = timeout(ANSWER_TIMEOUT, call).await;
        reply.map_err(|_| anyhow!("{} did not answer within {ANSWER_TIMEOUT:?}", self.url))?
    }

    pub async fn health<Report: DeserializeOwned>(&self) -> Result<Report> {
        let (url, (status, body)) = (&self.url, self.get("/health").await?);
        // The probes give only the status to a caller without the key. The API says whether that is why.
        let is_brief = body.as_object().is_some_and(|fields| fields.len() == 1) && body["status"].is_string();
        if is_brief && self.get("/v1/models").await.is_ok_and(|(status, _)| status == StatusCode::UNAUTHORIZED) {
            let fault = if self.api_key.is_some() { "refused this API key" } else { "needs an API key" };
            bail!("{url} {fault}; give the server's own with --api-key");
        }
        if let (StatusCode::FORBIDDEN, Some(message)) = (status, body["error"]["message"].as_str()) {
            bail!("{url} refused the call: {message}");
        }
        serde_json::from_value(body)
            .map_err(|_| anyhow!("{url} is not a Spillway server: /health gave {status} and no report"))
    }

    /// Waits for as long as the server takes.
    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let (status, body) = read_json(self.send(Method::POST, path, body.to_string()).await?).await?;
        if status.is_success() { Ok(body) } else { Err(refusal(status, &body)) }
    }

    /// Sends a request that asks for a stream. Dropping the events cancels it.
    pub async fn stream(&self, path: &str, body: String) -> Result<Events<'_>> {
        let response = unless_silent(&self.url, self.send(Method::POST, path, body)).await??;
        if !response.status().is_success() {
            let (status, body) = unless_silent(&self.url, read_json(response)).await??;
            return Err(refusal(status, &body));
        }
        Ok(Events { url: &self.url, response, pending: Vec::new() })
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Response> {
        let mut request =
            self.http.request(method, format!("{}{path}", self.url)).header(CONTENT_TYPE, "application/json");
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        request.body(body).send().await.map_err(root_cause).with_context(|| format!("cannot reach {}", self.url))
    }
}

fn refusal(status: StatusCode, body: &Value) -> Error {
    anyhow!("{status}: {}", body["error"]["message"].as_str().unwrap_or("no reason was given"))
}

async fn unless_silent<T>(url: &Url, work: impl Future<Output = T>) -> Result<T> {
    timeout(STREAM_TIMEOUT, work).await.map_err(|_| anyhow!("{url} was silent for {STREAM_TIMEOUT:?}"))
}

/// The layers above it only say that a request failed.
fn root_cause(error: reqwest::Error) -> Error {
    anyhow!("{}", Error::new(error).root_cause())
}

/// The body is `null` unless it is JSON.
async fn read_json(mut response: Response) -> Result<(StatusCode, Value)> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(root_cause).context("cannot read the server's reply")? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_BYTES, "cannot read the server's reply: length limit exceeded");
    }
    Ok((response.status(), serde_json::from_slice(&bytes).unwrap_or_default()))
}

pub struct Events<'a> {
    url: &'a Url,
    response: Response,
    pending: Vec<u8>,
}

impl Events<'_> {
    /// The next JSON event. One that reports an error is an `Err`.
    pub async fn next(&mut self) -> Result<Option<Value>> {
        loop {
            while let Some(end) = self.pending.iter().position(|&byte| byte == b'\n') {
                if let Some(event) = parse_event(self.pending.drain(..=end).as_slice())? {
                    return Ok(Some(event));
                }
            }
            ensure!(self.pending.len() <= MAX_BYTES, "the reply is not a stream of events");
            let chunk = unless_silent(self.url, self.response.chunk()).await?;
            let Some(chunk) = chunk.map_err(root_cause).context("the stream broke")? else { return Ok(None) };
            self.pending.extend(chunk);
        }
    }
}

fn parse_event(line: &[u8]) -> Result<Option<Value>> {
    let Some(data) = line.strip_prefix(b"data: ").filter(|data| data.starts_with(b"{")) else { return Ok(None) };
    let event: Value = serde_json::from_slice(data).context("an event is not JSON")?;
    if let Some(message) = event["error"]["message"].as_str() {
        bail!("{message}");
    }
    Ok(Some(event))
}
