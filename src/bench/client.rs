//! The two HTTP calls that a measurement makes: `/health`, and a streamed completion.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request, Response, StatusCode, Uri, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};

use super::health::Health;

const HEALTH_PATIENCE: Duration = Duration::from_secs(10);
/// The gateway sends a comment every 15 s while it has no token, so only a dead one is silent for this long.
const STREAM_PATIENCE: Duration = Duration::from_secs(60);
const MOST_BYTES: usize = 16 << 20;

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

#[derive(Clone)]
pub struct Client {
    pub url: Url,
    pub api_key: Option<String>,
}

/// Seconds from sending a request to its first token, and to its last.
pub struct Timing {
    pub first: f64,
    pub last: f64,
}

impl Client {
    pub async fn health(&self) -> Result<Health> {
        let url = &self.url;
        let call = async { read_json(self.send(Method::GET, "/health", String::new()).await?).await };
        let reply = timeout(HEALTH_PATIENCE, call).await;
        let (status, body) = reply.map_err(|_| anyhow!("{url} did not answer within {HEALTH_PATIENCE:?}"))??;
        if body.as_object().is_some_and(|fields| fields.len() == 1) && body["status"].is_string() {
            // The probes give only the status to a caller without the key. The API says whether that is why.
            let probe = timeout(HEALTH_PATIENCE, self.send(Method::GET, "/v1/models", String::new())).await;
            if probe.is_ok_and(|probe| probe.is_ok_and(|probe| probe.status() == StatusCode::UNAUTHORIZED)) {
                let fault = if self.api_key.is_some() { "refused this API key" } else { "needs an API key" };
                bail!("{url} {fault}; give the server's own with --api-key");
            }
        }
        serde_json::from_value(body)
            .map_err(|_| anyhow!("{url} is not a Spillway server: /health gave {status} and no report"))
    }

    /// Asks for exactly `output` tokens at temperature 1.
    pub fn complete(&self, prompt: &[u32], output: u32) -> impl Future<Output = Result<Timing>> + use<> {
        let body = json!({
            "prompt": prompt, "max_tokens": output, "ignore_eos": true, "temperature": 1, "top_p": 1, "top_k": 0,
            "stream": true, "return_token_ids": true,
        });
        let (client, body) = (self.clone(), body.to_string());
        async move { client.stream(body, output as usize).await.context("a request failed") }
    }

    async fn stream(&self, body: String, output: usize) -> Result<Timing> {
        let silence = |_| anyhow!("{} was silent for {STREAM_PATIENCE:?}", self.url);
        let sent = Instant::now();
        let response = timeout(STREAM_PATIENCE, self.send(Method::POST, "/v1/completions", body));
        let mut response = response.await.map_err(silence)??;
        if !response.status().is_success() {
            let (status, body) = timeout(STREAM_PATIENCE, read_json(response)).await.map_err(silence)??;
            bail!("{status}: {}", body["error"]["message"].as_str().unwrap_or("no reason was given"));
        }
        let (mut pending, mut tokens, mut timing) = (Vec::new(), 0, None);
        while let Some(frame) = timeout(STREAM_PATIENCE, response.frame()).await.map_err(silence)? {
            let now = sent.elapsed().as_secs_f64();
            pending.extend(frame.context("the stream broke")?.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
                let count = count_tokens(pending.drain(..=end).as_slice())?;
                if count > 0 {
                    tokens += count;
                    timing.get_or_insert(Timing { first: now, last: now }).last = now;
                }
            }
            ensure!(pending.len() <= MOST_BYTES, "the reply is not a stream of events");
        }
        timing.filter(|_| tokens == output).with_context(|| format!("{tokens} tokens came back instead of {output}"))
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
    let body = Limited::new(response.into_body(), MOST_BYTES).collect().await;
    let bytes = body.map_err(|error| anyhow!("cannot read the server's reply: {error}"))?.to_bytes();
    Ok((status, serde_json::from_slice(&bytes).unwrap_or_default()))
}

/// The tokens in one line of a stream.
fn count_tokens(line: &[u8]) -> Result<usize> {
    let Some(data) = line.strip_prefix(b"data: ").filter(|data| data.starts_with(b"{")) else { return Ok(0) };
    let event: Value = serde_json::from_slice(data).context("an event is not JSON")?;
    if let Some(message) = event["error"]["message"].as_str() {
        bail!("{message}");
    }
    Ok(event["choices"][0]["token_ids"].as_array().map_or(0, Vec::len))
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
