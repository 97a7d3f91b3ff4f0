//! The call that a measurement times: a streamed completion.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;

use crate::common::client::Client;

/// Seconds from sending a request to its first token (TTFT), and to its last (end-to-end latency).
pub struct Timing {
    pub ttft: f64,
    pub latency: f64,
}

impl Client {
    /// Asks for exactly `output` tokens at temperature 1.
    pub fn complete(&self, prompt: &[u32], output: u32) -> impl Future<Output = Result<Timing>> + use<> {
        let body = json!({
            "prompt": prompt, "max_tokens": output, "ignore_eos": true, "temperature": 1, "top_p": 1, "top_k": 0,
            "stream": true, "return_token_ids": true,
        });
        let (client, body) = (self.clone(), body.to_string());
        async move { client.time(body, output as usize).await.context("a request failed") }
    }

    async fn time(&self, body: String, output: usize) -> Result<Timing> {
        let sent = Instant::now();
        let mut events = self.stream("/v1/completions", body).await?;
        let (mut tokens, mut timing) = (0, None);
        while let Some(event) = events.next().await? {
            let now = sent.elapsed().as_secs_f64();
            let count = event["choices"][0]["token_ids"].as_array().map_or(0, Vec::len);
            if count > 0 {
                tokens += count;
                timing.get_or_insert(Timing { ttft: now, latency: now }).latency = now;
            }
        }
        timing.filter(|_| tokens == output).with_context(|| format!("{tokens} tokens came back instead of {output}"))
    }
}
