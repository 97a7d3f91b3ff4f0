//! The one stream of events that every API is translated from. An unstreamed reply is made of the same chunks.

use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt};
use spillway_proto::Alternative;

use super::request::{Echo, Job, OutputDecoder};
use crate::chat::Delta;
use crate::chat::Model;
use crate::cluster::{Cluster, Generation, Outcome, RequestTracker, Step};
use crate::error::{ApiError, Result};
use crate::tokenizer::StopStrings;

/// The chunks of all choices, as they come. Dropping it cancels the request, which is what to do after an error.
pub type Reply = BoxStream<'static, Result<Chunk>>;

/// A stretch of one choice. Deltas may lag behind tokens, while a character, a tag, a call or a possible stop string
/// is incomplete.
#[derive(Default)]
pub struct Chunk {
    pub choice: u32,
    pub deltas: Vec<Delta>,
    /// The prompt's tokens, if it is echoed and scored.
    pub echoed: Vec<Token>,
    pub generated: Vec<Token>,
    /// Set on a choice's last chunk, and on no other.
    pub end: Option<Box<Finish>>,
}

#[derive(Clone)]
pub struct Token {
    pub id: u32,
    /// Characters of the reply's text that come before it.
    pub offset: usize,
    /// Absent for a prompt token that was not scored.
    pub logprob: Option<f32>,
    pub top: Vec<Alternative>,
}

pub struct Finish {
    pub reason: FinishReason,
    pub usage: Usage,
    /// What the model could not take of the request, and why there is neither text nor a call, if either is so.
    pub notice: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FinishReason {
    EndOfTurn,
    StopString(String),
    /// The model waits for the results of its calls.
    Calls,
    Length,
}

/// In tokens. `cached` are among those of the prompt, and `reasoning` among those of the output.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
    pub reasoning: usize,
}

/// Returns once every choice is queued. Each samples with a seed one higher than the last.
pub async fn start(cluster: &Arc<Cluster>, tracker: &RequestTracker, job: Job) -> Result<Reply> {
    let count = job.choices as usize;
    let jobs = std::iter::repeat_n(job, count);
    let choices = jobs.zip(0..).map(|(job, index)| Choice::start(cluster, tracker, job, index).map_ok(Choice::chunks));
    let mut choices = try_join_all(choices).await.map_err(|error| match error {
        ApiError::QueueFull if count > 1 => ApiError::NoRoomForChoices(count),
        other => other,
    })?;
    Ok(if choices.len() == 1 { choices.remove(0) } else { stream::select_all(choices).boxed() })
}

struct Choice {
    index: u32,
    generation: Generation,
    model: Arc<Model>,
    stop_token_ids: Vec<u32>,
    fills_context: bool,
    /// The prompt, until its scores are in and it can go out ahead of the first generated token.
    echo: Option<Chunk>,
    scores: usize,
    decoder: OutputDecoder,
    stop: StopStrings,
    characters: usize,
    usage: Usage,
    /// Something has come out that a user would take for a reply.
    answered: bool,
    called: bool,
    notice: Option<String>,
}

impl Choice {
    async fn start(cluster: &Arc<Cluster>, tracker: &RequestTracker, mut job: Job, index: u32) -> Result<Box<Self>> {
        if let Some(sampling) = &mut job.work.sampling {
            sampling.seed = sampling.seed.wrapping_add(index.into());
        }
        let characters = job.echo.as_ref().map_or(0, |echo| echo.text.chars().count());
        let echo = job.echo.map(|Echo { text, offsets }| {
            let token = |(&id, offset)| Token { id, offset, logprob: None, top: Vec::new() };
            let scored = if job.work.score_prompt_from.is_some() { &job.work.prompt[..] } else { &[] };
            let echoed = scored.iter().zip(offsets).map(token).collect();
            Chunk { deltas: text_delta(text), echoed, ..Chunk::default() }
        });
        Ok(Box::new(Self {
            index,
            stop_token_ids: job.work.stop_token_ids.clone(),
            usage: Usage { prompt: job.work.prompt.len(), ..Usage::default() },
            generation: Generation::start(cluster, tracker, &job.model, job.work).await?,
            model: job.model,
            fills_context: job.fills_context,
            answered: echo.is_some(),
            echo,
            scores: 0,
            decoder: job.decoder,
            stop: StopStrings::new(job.stop),
            characters,
            called: false,
            notice: job.notice,
        }))
    }

    fn chunks(self: Box<Self>) -> Reply {
        let chunks = stream::unfold(Some(self), async |choice| {
            let mut choice = choice?;
            let chunk = choice.next().await;
            let more = chunk.as_ref().is_ok_and(|chunk| chunk.end.is_none());
            Some((chunk, more.then_some(choice)))
        });
        chunks.boxed()
    }

    async fn next(&mut self) -> Result<Chunk> {
        loop {
            match self.generation.next().await? {
                Step::Scored(score) => {
                    self.scores += 1;
                    if let Some(token) = self.echo.as_mut().and_then(|echo| echo.echoed.get_mut(self.scores)) {
                        (token.logprob, token.top) = (Some(score.logprob), score.top);
                    }
                }
                Step::Generated(token) => return Ok(self.push(token)),
                Step::Finished(finish) => return Ok(self.finish(finish)),
            }
        }
    }

    fn push(&mut self, token: spillway_proto::Token) -> Chunk {
        let vocabulary = &self.model.vocabulary;
        let deltas = match &mut self.decoder {
            OutputDecoder::Chat(parser) => parser.push(token.id),
            OutputDecoder::Plain(_) if vocabulary.is_special(token.id) || self.stop_token_ids.contains(&token.id) => {
                Vec::new()
            }
            OutputDecoder::Plain(detokenizer) => text_delta(detokenizer.push(vocabulary, token.id)),
        };
        let token = Token { id: token.id, offset: self.characters, logprob: Some(token.logprob), top: token.top };
        self.usage.output += 1;
        let mut chunk = self.chunk(deltas);
        chunk.generated.push(token);
        let is_done = matches!(&self.decoder, OutputDecoder::Chat(parser) if parser.is_done());
        chunk.end = self.stop_string().or(is_done.then_some(FinishReason::Calls)).map(|reason| self.end(reason));
        chunk
    }

    fn finish(&mut self, finish: Outcome) -> Chunk {
        let deltas = match &mut self.decoder {
            OutputDecoder::Chat(parser) => parser.finish(),
            OutputDecoder::Plain(detokenizer) => text_delta(detokenizer.flush()),
        };
        let mut chunk = self.chunk(deltas);
        let held = self.stop.flush();
        self.show(held, &mut chunk);
        let reason = self.stop_string().unwrap_or(match finish {
            Outcome::Stop => FinishReason::EndOfTurn,
            Outcome::Length => FinishReason::Length,
        });
        chunk.end = Some(self.end(reason));
        chunk
    }

    /// Stop strings are sought in the text alone: one inside reasoning or a call would leave no answer.
    fn chunk(&mut self, deltas: Vec<Delta>) -> Chunk {
        let mut chunk = Chunk { choice: self.index, ..self.echo.take().unwrap_or_default() };
        for delta in deltas {
            if let Delta::Text(text) = delta {
                self.characters += text.chars().count();
                let (text, stopped) = self.stop.push(&text);
                self.show(text, &mut chunk);
                if stopped {
                    break;
                }
            } else {
                let held = self.stop.flush();
                self.show(held, &mut chunk);
                self.called |= matches!(delta, Delta::Call { .. });
                chunk.deltas.push(delta);
            }
        }
        chunk
    }

    fn show(&mut self, text: String, chunk: &mut Chunk) {
        if !text.is_empty() {
            self.answered = self.answered || matches!(self.decoder, OutputDecoder::Plain(_)) || !text.trim().is_empty();
            chunk.deltas.push(Delta::Text(text));
        }
    }

    fn stop_string(&self) -> Option<FinishReason> {
        self.stop.found().map(|stop| FinishReason::StopString(stop.into()))
    }

    fn end(&mut self, reason: FinishReason) -> Box<Finish> {
        self.generation.conclude();
        self.usage.cached = self.generation.cached_tokens();
        let mut in_reasoning = false;
        if let OutputDecoder::Chat(parser) = &self.decoder {
            (self.usage.reasoning, in_reasoning) = (parser.reasoning_tokens(), parser.in_reasoning());
        }
        let reason = if self.called && reason != FinishReason::Length { FinishReason::Calls } else { reason };
        let mut notice = self.notice.take();
        if !self.answered && !self.called {
            let why = self.why_empty(&reason, in_reasoning);
            tracing::warn!(parent: self.generation.span(), "{why}");
            notice = Some([Some(why), notice].into_iter().flatten().collect::<Vec<_>>().join("; "));
        }
        Box::new(Finish { reason, usage: self.usage, notice })
    }

    /// It goes to the log too, so it quotes nothing.
    fn why_empty(&self, reason: &FinishReason, in_reasoning: bool) -> String {
        let Usage { prompt, output, reasoning, .. } = self.usage;
        let (limit, remedy) = if self.fills_context {
            (format!("the context of {} tokens filled up", prompt + output), "shorten the prompt")
        } else {
            (format!("the output limit of {output} tokens was reached"), "raise the limit")
        };
        let why = match reason {
            FinishReason::Length if in_reasoning => {
                format!("{limit} while the model was still reasoning; {remedy}, or set a thinking budget")
            }
            FinishReason::Length if reasoning > 0 => {
                format!("{limit} just after the model's reasoning; {remedy}, or set a thinking budget")
            }
            FinishReason::Length => format!("{limit} with nothing generated but special tokens or blanks; {remedy}"),
            FinishReason::StopString(_) => "it began with a stop string".into(),
            _ if reasoning > 0 => "the model ended its turn with nothing but reasoning".into(),
            _ => "the model ended its turn without writing any text".into(),
        };
        format!("the reply is empty because {why}")
    }
}

fn text_delta(text: String) -> Vec<Delta> {
    if text.is_empty() { Vec::new() } else { vec![Delta::Text(text)] }
}

impl Chunk {
    /// Appends the next chunk of the same choice, joining deltas of a kind.
    pub fn extend(&mut self, next: Self) {
        for delta in next.deltas {
            match (self.deltas.last_mut(), delta) {
                (Some(Delta::Reasoning(text)), Delta::Reasoning(more))
                | (Some(Delta::Text(text)), Delta::Text(more))
                | (Some(Delta::Arguments(text)), Delta::Arguments(more)) => *text += &more,
                (_, delta) => self.deltas.push(delta),
            }
        }
        self.echoed.extend(next.echoed);
        self.generated.extend(next.generated);
        (self.choice, self.end) = (next.choice, next.end);
    }
}
