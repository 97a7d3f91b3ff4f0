//! All that bends a request's draws. It follows from the request's tokens alone, so it is the same after a resumption.

mod compiler;
mod penalties;
mod thinking;

use std::time::Duration;

use spillway_backend::Shaping;
use spillway_grammar::Constraint;
use spillway_proto::{EndReason, Ending, Request};

pub use compiler::Compiler;
use compiler::{Pending, Readers};
use penalties::Penalties;
use thinking::Thinking;

/// The token that a draw must give, or else how it is shaped. The shaping's pick is yet to be set.
pub type Next = (Option<u32>, Option<Shaping>);

#[derive(Clone)]
enum Grammar {
    None,
    Compiling(Pending),
    /// With the mask for the next token.
    Ready(Box<Constraint>, Vec<u32>),
}

#[derive(Clone)]
pub struct Steering {
    min_p: f32,
    penalties: Penalties,
    thinking: Option<Thinking>,
    grammar: Grammar,
    drawable: usize,
}

fn invalid(message: impl ToString) -> Ending {
    Ending::new(EndReason::Invalid, message.to_string())
}

impl Steering {
    pub fn new(request: &Request, drawable: usize, compiler: Option<&Compiler>) -> Result<Self, Ending> {
        let Request { prompt, generated, .. } = request;
        let min_p = request.sampling.map_or(0.0, |sampling| sampling.min_p);
        if !(0.0..=1.0).contains(&min_p) {
            return Err(invalid(format!("min_p must be from 0 to 1, not {min_p}")));
        }
        let penalties =
            Penalties::new(request.penalties.clone().unwrap_or_default(), prompt, drawable).map_err(invalid)?;
        let thinking =
            request.thinking.clone().map(|budget| Thinking::new(budget, drawable)).transpose().map_err(invalid)?;
        let mut this = Self { min_p, penalties, thinking: None, grammar: Grammar::None, drawable };
        generated.iter().for_each(|&token| this.penalties.observe(token));
        match compiler {
            Some(compiler) if thinking.is_some() || !request.grammar.is_empty() => {
                this.grammar = Grammar::Compiling(compiler.compile(request, thinking).map_err(invalid)?);
            }
            _ if !request.grammar.is_empty() => return Err(invalid("this worker takes no grammars")),
            _ => this.thinking = thinking.map(|thinking| thinking.resume(None, generated)),
        }
        Ok(this)
    }

    pub fn is_ready(&self) -> bool {
        !matches!(self.grammar, Grammar::Compiling(_))
    }

    /// Takes in the grammar, if it is compiled within `patience`. An `Err` ends the request.
    pub fn poll(&mut self, patience: Duration) -> Result<(), Ending> {
        if let Grammar::Compiling(pending) = &self.grammar
            && let Some(compiled) = pending.wait(patience)
        {
            let Readers { constraint, thinking } = compiled.map_err(invalid)?;
            self.thinking = thinking;
            self.grammar = constraint.map_or(Grammar::None, |it| Grammar::Ready(Box::new(it), Vec::new()));
            self.advance(None)?;
        }
        Ok(())
    }

    /// Whether the draw that follows this many must wait until they are all known.
    pub fn needs_all_of(&self, drawn: usize) -> bool {
        !matches!(self.grammar, Grammar::None)
            || self.penalties.follow_tokens()
            || self.thinking.as_ref().is_some_and(|thinking| thinking.may_force(drawn))
    }

    pub fn nudges(&self) -> usize {
        self.penalties.nudges.len()
    }

    /// For the draw that follows this many.
    pub fn next(&self, drawn: usize) -> Next {
        let allowed = if let Grammar::Ready(_, mask) = &self.grammar { Some(mask.clone()) } else { None };
        let shaping = Shaping { pick: 0, nudges: self.penalties.nudges.clone(), allowed, min_p: self.min_p };
        let forced = self.thinking.as_ref().and_then(|thinking| thinking.forced(drawn, |id| shaping.allows(id)));
        let shapes = forced.is_none() && shaping != Shaping::default();
        (forced, shapes.then_some(shaping))
    }

    /// What would follow each token of `output` after the `drawn` that it has seen, for as long as they could be drawn
    /// and the request go on.
    pub fn along(&self, output: &[u32], drawn: usize) -> Vec<Next> {
        let (mut fork, mut steps) = (self.clone(), vec![self.next(drawn)]);
        for (count, &token) in (drawn + 1..).zip(&output[drawn..]).take_while(|&(_, &id)| (id as usize) < self.drawable)
        {
            let (forced, shaping) = &steps[steps.len() - 1];
            let drawable = forced.is_none_or(|id| id == token) && shaping.as_ref().is_none_or(|it| it.allows(token));
            if !drawable || fork.observe(&output[..count]).is_err() {
                break;
            }
            steps.push(fork.next(count));
        }
        steps.split_off(1)
    }

    /// `output` ends with a new token, which did not end the request. An `Err` does.
    pub fn observe(&mut self, output: &[u32]) -> Result<(), Ending> {
        let Some(&token) = output.last() else { return Ok(()) };
        self.penalties.observe(token);
        self.thinking.iter_mut().for_each(|thinking| thinking.observe(output));
        self.advance(Some(token))
    }

    fn advance(&mut self, token: Option<u32>) -> Result<(), Ending> {
        let Grammar::Ready(constraint, mask) = &mut self.grammar else { return Ok(()) };
        token.map_or(Ok(()), |token| constraint.accept(token)).map_err(invalid)?;
        *mask = constraint.mask().map_err(invalid)?;
        mask.resize(self.drawable.div_ceil(32), 0);
        match Shaping::allows_any(mask, self.drawable) {
            true => Ok(()),
            false if constraint.is_complete() => Err(Ending::new(EndReason::Stop, "")),
            false => Err(invalid("the grammar allows no token of this model here")),
        }
    }
}
