//! A client of the gateway, for `bench` and `chat`.

use std::{fmt, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request, Response, StatusCode, Uri, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The gateway sends a comment every 15 s while it has no token, so only a dead one is silent for this long.
const STREAM_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Url {
    /// `HOST:PORT`.
    authority: String,
    /// What precedes `/health` and `/v1`.
    prefix: String,
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |uri: Uri| {
            let (host, port) = (uri.host().filter(|host| !host.is_empty())?, uri.port_u16());
            let authority = format!("{host}:{}", port.unwrap_or(80));
            let plain = [host, &authority].contains(&uri.authority()?.as_str()) && uri.query().is_none();
            let prefix = uri.path().trim_end_matches('/').trim_end_matches("/v1").to_owned();
            (plain && uri.scheme_str().is_none_or(|scheme| scheme == "http")).then_some(Self { authority, prefix })
        };
        text.parse()
            .ok()
            .and_then(parse)
            .ok_or("give http://HOST:PORT, such as http://127.0.0.1:1919; TLS is not spoken")
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}{}", self.authority, self.prefix)
    }
}

impl Url {
    async fn patiently<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        timeout(STREAM_TIMEOUT, work).await.map_err(|_| anyhow!("{self} was silent for {STREAM_TIMEOUT:?}"))
    }
}

#[derive(Clone)]
pub struct Client {
    pub url: Url,
    pub api_key: Option<String>,
}

impl Client {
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

    /// Sends a request that asks for a stream. Dropping the events cancels it.
    pub async fn stream(&self, path: &str, body: String) -> Result<Events<'_>> {
        let response = self.url.patiently(self.send(Method::POST, path, body)).await??;
        if !response.status().is_success() {
            let (status, body) = self.url.patiently(read_json(response)).await??;
            bail!("{status}: {}", body["error"]["message"].as_str().unwrap_or("no reason was given"));
        }
        Ok(Events { url: &self.url, body: response.into_body(), pending: Vec::new() })
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Response<Incoming>> {
        let Url { authority, prefix } = &self.url;
        let mut request = Request::builder().method(method).uri(format!("{prefix}{path}"));
        request = request.header(header::HOST, authority).header(header::CONTENT_TYPE, "application/json");
        if let Some(key) = &self.api_key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let call = async {
            let socket = TcpStream::connect(authority).await?;
            socket.set_nodelay(true)?;
            let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender.send_request(request.body(body)?).await?)
        };
        call.await.with_context(|| format!("cannot reach {}", self.url))
    }
}

/// The body is `null` unless it is JSON.
async fn read_json(response: Response<Incoming>) -> Result<(StatusCode, Value)> {
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_BYTES).collect().await;
    let bytes = body.map_err(|error| anyhow!("cannot read the server's reply: {error}"))?.to_bytes();
    Ok((status, serde_json::from_slice(&bytes).unwrap_or_default()))
}

pub struct Events<'a> {
    url: &'a Url,
    body: Incoming,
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
            let Some(frame) = self.url.patiently(self.body.frame()).await? else { return Ok(None) };
            self.pending.extend(frame.context("the stream broke")?.into_data().unwrap_or_default());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let good = [
            ("host:1919", "http://host:1919"),
            ("http://[::1]:1/v1/", "http://[::1]:1"),
            ("http://host/llm/v1", "http://host:80/llm"),
        ];
        for (text, url) in good {
            assert_eq!(text.parse::<Url>().unwrap().to_string(), url);
        }
        for text in ["", "/v1", "http://", "http://:1", "https://host", "host:65536", "http://me@host", "http://h/?a"] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }
}
