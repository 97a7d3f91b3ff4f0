//! An HTTP client that does as little as it can, so that what is timed is the gateway.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const KEY: &str = "benchmark";
/// The end of a stream holds its usage.
const KEPT_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy)]
pub enum Protocol {
    Chat,
    Responses,
    Anthropic,
}

/// A streamed request, ready to be sent.
pub struct Ask {
    bytes: String,
    /// What a stream that brought every token has near its end.
    usage: String,
}

impl Ask {
    pub fn new(protocol: Protocol, prompt: &str, tokens: u32) -> Self {
        let messages = json!([{"role": "user", "content": prompt}]);
        let (path, count, mut body) = match protocol {
            Protocol::Chat => (
                "chat/completions",
                "completion_tokens",
                json!({"messages": messages, "max_tokens": tokens, "stream_options": {"include_usage": true}}),
            ),
            Protocol::Responses => {
                ("responses", "output_tokens", json!({"input": messages, "max_output_tokens": tokens}))
            }
            Protocol::Anthropic => ("messages", "output_tokens", json!({"messages": messages, "max_tokens": tokens})),
        };
        (body["model"], body["stream"]) = ("scripted".into(), true.into());
        let body = body.to_string();
        let head = format!("POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}");
        Self {
            bytes: format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
            usage: format!("\"{count}\":{tokens}"),
        }
    }
}

pub struct Client {
    socket: TcpStream,
}

impl Client {
    pub async fn connect(port: u16) -> Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        Ok(Self { socket })
    }

    /// Reads a whole stream, and returns how long it took until `first_word` ended a JSON string in it.
    pub async fn stream(&mut self, ask: &Ask, first_word: &str) -> Result<Duration> {
        let (mut seen, mut first, mark) =
            (Vec::with_capacity(4 * KEPT_BYTES), None, format!("{}\"", first_word.trim()));
        let start = Instant::now();
        self.socket.write_all(ask.bytes.as_bytes()).await?;
        while !seen.ends_with(b"\r\n0\r\n\r\n") {
            if seen.len() > 2 * KEPT_BYTES {
                seen.drain(..seen.len() - KEPT_BYTES);
            }
            ensure!(self.socket.read_buf(&mut seen).await? > 0, "the gateway closed the connection");
            if first.is_none() {
                let (elapsed, text) = (start.elapsed(), String::from_utf8_lossy(&seen));
                ensure!(text.starts_with("HTTP/1.1 200"), "the gateway refused: {text}");
                first = text.contains(&mark).then_some(elapsed);
            }
        }
        let end = String::from_utf8_lossy(&seen);
        first.filter(|_| end.contains(&ask.usage)).ok_or_else(|| anyhow::anyhow!("a stream lacks tokens: {end}"))
    }
}
