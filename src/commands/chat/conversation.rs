//! The messages so far, and the streaming of a reply.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::signal::ctrl_c;

use super::screen::{self, Screen};
use crate::{args, common::client::Client};

pub struct Conversation {
    client: Client,
    pub model: String,
    pub system: Option<String>,
    pub messages: Vec<Value>,
    /// Parts that go before the text of the next question.
    pub images: Vec<Value>,
    /// All of a request but its messages. The server takes a null as absent.
    settings: Value,
}

pub enum ReplyEnd {
    Finished {
        figures: String,
    },
    /// By Ctrl-C.
    Stopped,
    /// Standard output was closed.
    OutputClosed,
}

impl Conversation {
    pub fn new(client: Client, model: String, args: &args::Chat) -> Self {
        let settings = json!({
            "model": model, "stream": true, "stream_options": {"include_usage": true},
            "temperature": args.temperature, "top_p": args.top_p, "max_tokens": args.max_tokens, "seed": args.seed,
            "reasoning_effort": args.reasoning_effort,
        });
        Self { client, model, system: args.system.clone(), messages: Vec::new(), images: Vec::new(), settings }
    }

    /// Prints the reply as it comes. As much of it as came is remembered; a question that got no answer is not.
    pub async fn ask(&mut self, question: &str) -> Result<ReplyEnd> {
        let mut parts = std::mem::take(&mut self.images);
        parts.push(json!({"type": "text", "text": question}));
        let content = if parts.len() > 1 { parts.into() } else { Value::from(question) };
        let question = json!({"role": "user", "content": content});
        let system = self.system.as_ref().map(|text| json!({"role": "system", "content": text}));
        let mut request = self.settings.clone();
        request["messages"] = system.iter().chain(&self.messages).chain([&question]).cloned().collect();

        let mut answer = String::new();
        let finish = tokio::select! {
            biased;
            _ = ctrl_c() => Ok(ReplyEnd::Stopped),
            finish = self.receive(&request, &mut answer) => finish,
        };
        if !answer.is_empty() {
            self.messages.extend([question, json!({"role": "assistant", "content": answer})]);
        }
        finish
    }

    async fn receive(&self, request: &Value, answer: &mut String) -> Result<ReplyEnd> {
        let mut screen = Screen::default();
        let mut events = self.client.stream("/v1/chat/completions", request.to_string()).await?;
        let (mut first, mut last_choice, mut tokens) = (None, None, 0);
        while let Some(event) = events.next().await? {
            let choice = &event["choices"][0];
            let text = |field| choice["delta"][field].as_str().unwrap_or_default();
            let (reasoning, content) = (text("reasoning_content"), text("content"));
            if !(reasoning.is_empty() && content.is_empty()) {
                first.get_or_insert_with(Instant::now);
            }
            screen.reasoning(reasoning);
            answer.push_str(content);
            match screen.answer(content) {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(ReplyEnd::OutputClosed),
                written => written.context("cannot write the reply")?,
            }
            tokens = event["usage"]["completion_tokens"].as_u64().unwrap_or(tokens);
            if choice["finish_reason"].is_string() {
                last_choice = Some(choice.clone());
            }
        }
        drop(screen);
        let choice = last_choice.context("the stream ended before the reply did")?;
        match choice["notice"].as_str() {
            Some(notice) => screen::note(notice),
            None if choice["finish_reason"] == "length" => {
                screen::note("The reply reached the output limit or the end of the context.");
            }
            None if answer.trim().is_empty() => screen::note("The model ended its turn without writing an answer."),
            None => {}
        }
        let figures = match (tokens, first) {
            (1, _) => "1 token".into(),
            (2.., Some(first)) => {
                format!("{tokens} tokens, {:.1} tok/s", (tokens - 1) as f64 / first.elapsed().as_secs_f64())
            }
            _ => format!("{tokens} tokens"),
        };
        Ok(ReplyEnd::Finished { figures })
    }
}
