//! The one stream of events that every API is translated from. An unstreamed reply is its parts joined.

use std::sync::Arc;

use spillway_proto::Alternative;

use crate::cluster::Cluster;
use crate::error::Result;
use crate::generation::{Finish, Generation, Step};
use crate::model::Model;
use crate::request::{Echo, Job};
use crate::text::{Detokenizer, StopStrings};

/// A stretch of the reply. Text may lag behind tokens, while a character or a possible stop string is incomplete.
#[derive(Default)]
pub struct Part {
    pub text: String,
    /// The prompt's tokens, if it is echoed.
    pub echoed: Vec<Token>,
    pub drawn: Vec<Token>,
    /// Set on the last part, and on no other.
    pub finish: Option<Finish>,
}

pub struct Token {
    pub id: u32,
    /// Characters of the reply that come before it.
    pub offset: usize,
    /// Absent for a prompt token that was not scored.
    pub logprob: Option<f32>,
    pub top: Vec<Alternative>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// Dropping it cancels the request.
pub struct Reply {
    /// Absent once the reply has ended.
    generation: Option<Generation>,
    model: Arc<Model>,
    stop_token_ids: Vec<u32>,
    /// The prompt, until its scores are in and it can go out ahead of the first drawn token.
    echo: Part,
    scores: usize,
    detokenizer: Detokenizer,
    stop: StopStrings,
    characters: usize,
    usage: Usage,
}

impl Reply {
    pub async fn start(cluster: Arc<Cluster>, job: Job) -> Result<Self> {
        let echo = job.echo.map_or_else(Part::default, |Echo { text, offsets }| {
            let token = |(&id, offset)| Token { id, offset, logprob: None, top: Vec::new() };
            Part { text, echoed: job.work.prompt.iter().zip(offsets).map(token).collect(), ..Part::default() }
        });
        Ok(Self {
            stop_token_ids: job.work.stop_token_ids.clone(),
            usage: Usage { prompt_tokens: job.work.prompt.len(), completion_tokens: 0 },
            generation: Some(Generation::start(cluster, job.model.digest.clone(), job.work).await?),
            model: job.model,
            characters: echo.text.chars().count(),
            echo,
            scores: 0,
            detokenizer: job.detokenizer,
            stop: StopStrings::new(job.stop),
        })
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The next part, until one has finished the reply or an error has.
    pub async fn next(&mut self) -> Result<Option<Part>> {
        while let Some(generation) = &mut self.generation {
            let part = match generation.next().await.inspect_err(|_| self.generation = None)? {
                Step::Scored(score) => {
                    self.scores += 1;
                    if let Some(token) = self.echo.echoed.get_mut(self.scores) {
                        (token.logprob, token.top) = (Some(score.logprob), score.top);
                    }
                    continue;
                }
                Step::Drawn(token) => self.draw(token),
                Step::Finished(finish) => self.finish(finish),
            };
            if part.finish.is_some() {
                self.generation = None;
            }
            return Ok(Some(std::mem::take(&mut self.echo).then(part)));
        }
        Ok(None)
    }

    pub async fn whole(&mut self) -> Result<Part> {
        let mut whole = Part::default();
        while let Some(part) = self.next().await? {
            whole = whole.then(part);
        }
        Ok(whole)
    }

    fn draw(&mut self, token: spillway_proto::Token) -> Part {
        let vocabulary = &self.model.vocabulary;
        let silent = vocabulary.is_special(token.id) || self.stop_token_ids.contains(&token.id);
        let piece = if silent { String::new() } else { self.detokenizer.push(vocabulary, token.id) };
        let token = Token { id: token.id, offset: self.characters, logprob: Some(token.logprob), top: token.top };
        self.characters += piece.chars().count();
        self.usage.completion_tokens += 1;
        let (text, stopped) = self.stop.push(&piece);
        Part { text, echoed: Vec::new(), drawn: vec![token], finish: stopped.then_some(Finish::Stop) }
    }

    fn finish(&mut self, finish: Finish) -> Part {
        let (text, stopped) = self.stop.push(&self.detokenizer.flush());
        let finish = Some(if stopped { Finish::Stop } else { finish });
        Part { text: text + &self.stop.flush(), finish, ..Part::default() }
    }
}

impl Part {
    /// The echoed tokens, then the drawn ones.
    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.echoed.iter().chain(&self.drawn)
    }

    fn then(mut self, next: Self) -> Self {
        self.text += &next.text;
        self.echoed.extend(next.echoed);
        self.drawn.extend(next.drawn);
        self.finish = next.finish;
        self
    }
}
