//! The one stream of events that every API is translated from. An unstreamed reply is made of the same parts.

use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt};
use spillway_proto::Alternative;

use crate::caller::Caller;
use crate::chat::Piece;
use crate::cluster::Cluster;
use crate::error::{ApiError, Result};
use crate::generation::{Generation, Outcome, Step};
use crate::model::Model;
use crate::request::{Echo, Job, Reader};
use crate::text::StopStrings;

/// The parts of all choices, as they come. Dropping it cancels the request, which is what to do after an error.
pub type Reply = BoxStream<'static, Result<Part>>;

/// A stretch of one choice. Pieces may lag behind tokens, while a character, a tag, a call or a possible stop string
/// is incomplete.
#[derive(Default)]
pub struct Part {
    pub choice: u32,
    pub pieces: Vec<Piece>,
    /// The prompt's tokens, if it is echoed and scored.
    pub echoed: Vec<Token>,
    pub drawn: Vec<Token>,
    /// Set on a choice's last part, and on no other.
    pub end: Option<Box<End>>,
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

pub struct End {
    pub reason: Reason,
    pub usage: Usage,
    /// What the model could not take of the request, and why there is neither text nor a call, if either is so.
    pub notice: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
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

/// Returns once every choice is queued. Each draws with a seed one higher than the last.
pub async fn start(cluster: &Arc<Cluster>, caller: &Caller, job: Job) -> Result<Reply> {
    let count = job.choices as usize;
    let jobs = std::iter::repeat_n(job, count);
    let choices = jobs.zip(0..).map(|(job, index)| Choice::start(cluster, caller, job, index).map_ok(Choice::parts));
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
    /// The prompt, until its scores are in and it can go out ahead of the first drawn token.
    echo: Option<Part>,
    scores: usize,
    reader: Reader,
    stop: StopStrings,
    characters: usize,
    usage: Usage,
    /// Something has come out that a user would take for a reply.
    answered: bool,
    called: bool,
    notice: Option<String>,
}

impl Choice {
    async fn start(cluster: &Arc<Cluster>, caller: &Caller, mut job: Job, index: u32) -> Result<Box<Self>> {
        if let Some(sampling) = &mut job.work.sampling {
            sampling.seed = sampling.seed.wrapping_add(index.into());
        }
        let characters = job.echo.as_ref().map_or(0, |echo| echo.text.chars().count());
        let echo = job.echo.map(|Echo { text, offsets }| {
            let token = |(&id, offset)| Token { id, offset, logprob: None, top: Vec::new() };
            let scored = if job.work.score_prompt_from.is_some() { &job.work.prompt[..] } else { &[] };
            let echoed = scored.iter().zip(offsets).map(token).collect();
            Part { pieces: text_piece(text), echoed, ..Part::default() }
        });
        Ok(Box::new(Self {
            index,
            stop_token_ids: job.work.stop_token_ids.clone(),
            usage: Usage { prompt: job.work.prompt.len(), ..Usage::default() },
            generation: Generation::start(cluster, caller, &job.model, job.work).await?,
            model: job.model,
            fills_context: job.fills_context,
            answered: echo.is_some(),
            echo,
            scores: 0,
            reader: job.reader,
            stop: StopStrings::new(job.stop),
            characters,
            called: false,
            notice: job.notice,
        }))
    }

    fn parts(self: Box<Self>) -> Reply {
        let parts = stream::unfold(Some(self), async |choice| {
            let mut choice = choice?;
            let part = choice.next().await;
            let more = part.as_ref().is_ok_and(|part| part.end.is_none());
            Some((part, more.then_some(choice)))
        });
        parts.boxed()
    }

    async fn next(&mut self) -> Result<Part> {
        loop {
            match self.generation.next().await? {
                Step::Scored(score) => {
                    self.scores += 1;
                    if let Some(token) = self.echo.as_mut().and_then(|echo| echo.echoed.get_mut(self.scores)) {
                        (token.logprob, token.top) = (Some(score.logprob), score.top);
                    }
                }
                Step::Drawn(token) => return Ok(self.draw(token)),
                Step::Finished(finish) => return Ok(self.finish(finish)),
            }
        }
    }

    fn draw(&mut self, token: spillway_proto::Token) -> Part {
        let vocabulary = &self.model.vocabulary;
        let pieces = match &mut self.reader {
            Reader::Chat(parser) => parser.push(token.id),
            Reader::Plain(_) if vocabulary.is_special(token.id) || self.stop_token_ids.contains(&token.id) => {
                Vec::new()
            }
            Reader::Plain(detokenizer) => text_piece(detokenizer.push(vocabulary, token.id)),
        };
        let token = Token { id: token.id, offset: self.characters, logprob: Some(token.logprob), top: token.top };
        self.usage.output += 1;
        let mut part = self.part(pieces);
        part.drawn.push(token);
        let is_done = matches!(&self.reader, Reader::Chat(parser) if parser.is_done());
        part.end = self.stop_string().or(is_done.then_some(Reason::Calls)).map(|reason| self.end(reason));
        part
    }

    fn finish(&mut self, finish: Outcome) -> Part {
        let pieces = match &mut self.reader {
            Reader::Chat(parser) => parser.finish(),
            Reader::Plain(detokenizer) => text_piece(detokenizer.flush()),
        };
        let mut part = self.part(pieces);
        let held = self.stop.flush();
        self.show(held, &mut part);
        let reason = self.stop_string().unwrap_or(match finish {
            Outcome::Stop => Reason::EndOfTurn,
            Outcome::Length => Reason::Length,
        });
        part.end = Some(self.end(reason));
        part
    }

    /// Stop strings are sought in the text alone: one inside reasoning or a call would leave no answer.
    fn part(&mut self, pieces: Vec<Piece>) -> Part {
        let mut part = Part { choice: self.index, ..self.echo.take().unwrap_or_default() };
        for piece in pieces {
            if let Piece::Text(text) = piece {
                self.characters += text.chars().count();
                let (text, stopped) = self.stop.push(&text);
                self.show(text, &mut part);
                if stopped {
                    break;
                }
            } else {
                let held = self.stop.flush();
                self.show(held, &mut part);
                self.called |= matches!(piece, Piece::Call { .. });
                part.pieces.push(piece);
            }
        }
        part
    }

    fn show(&mut self, text: String, part: &mut Part) {
        if !text.is_empty() {
            self.answered = self.answered || matches!(self.reader, Reader::Plain(_)) || !text.trim().is_empty();
            part.pieces.push(Piece::Text(text));
        }
    }

    fn stop_string(&self) -> Option<Reason> {
        self.stop.found().map(|stop| Reason::StopString(stop.into()))
    }

    fn end(&mut self, reason: Reason) -> Box<End> {
        self.generation.conclude();
        self.usage.cached = self.generation.cached_tokens();
        let mut in_reasoning = false;
        if let Reader::Chat(parser) = &self.reader {
            (self.usage.reasoning, in_reasoning) = (parser.reasoning_tokens(), parser.in_reasoning());
        }
        let reason = if self.called && reason != Reason::Length { Reason::Calls } else { reason };
        let mut notice = self.notice.take();
        if !self.answered && !self.called {
            let why = self.why_empty(&reason, in_reasoning);
            tracing::warn!(parent: self.generation.span(), "{why}");
            notice = Some([Some(why), notice].into_iter().flatten().collect::<Vec<_>>().join("; "));
        }
        Box::new(End { reason, usage: self.usage, notice })
    }

    /// It goes to the log too, so it quotes nothing.
    fn why_empty(&self, reason: &Reason, in_reasoning: bool) -> String {
        let Usage { prompt, output, reasoning, .. } = self.usage;
        let (limit, remedy) = if self.fills_context {
            (format!("the context of {} tokens filled up", prompt + output), "shorten the prompt")
        } else {
            (format!("the output limit of {output} tokens was reached"), "raise the limit")
        };
        let why = match reason {
            Reason::Length if in_reasoning => {
                format!("{limit} while the model was still reasoning; {remedy}, or set a thinking budget")
            }
            Reason::Length if reasoning > 0 => {
                format!("{limit} just after the model's reasoning; {remedy}, or set a thinking budget")
            }
            Reason::Length => format!("{limit} with nothing drawn but special tokens or blanks; {remedy}"),
            Reason::StopString(_) => "it began with a stop string".into(),
            _ if reasoning > 0 => "the model ended its turn with nothing but reasoning".into(),
            _ => "the model ended its turn without writing any text".into(),
        };
        format!("the reply is empty because {why}")
    }
}

fn text_piece(text: String) -> Vec<Piece> {
    if text.is_empty() { Vec::new() } else { vec![Piece::Text(text)] }
}

impl Part {
    /// Appends the next part of the same choice, joining pieces of a kind.
    pub fn extend(&mut self, next: Self) {
        for piece in next.pieces {
            match (self.pieces.last_mut(), piece) {
                (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
                | (Some(Piece::Text(text)), Piece::Text(more))
                | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => *text += &more,
                (_, piece) => self.pieces.push(piece),
            }
        }
        self.echoed.extend(next.echoed);
        self.drawn.extend(next.drawn);
        (self.choice, self.end) = (next.choice, next.end);
    }
}
