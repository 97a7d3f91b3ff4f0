//! A request's logits processors: penalties, logit bias, min-p, a grammar's mask and a thinking budget.
//!
//! They follow from the request's tokens alone, so they are the same after a preemption.

mod grammar_compiler;
mod penalties;
mod thinking_budget;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use spillway_grammar::{Constraint, Error, SlowConstraint};
use spillway_ir::LogitsProcessing;
use spillway_proto::{Finish, FinishReason, Request};

pub use grammar_compiler::GrammarCompiler;
use grammar_compiler::{Pending, Queue};
use penalties::Penalties;
use thinking_budget::ThinkingState;

/// The token that is forced, or else how its logits are processed. The index of the sample request is yet to be set.
pub type NextSample = (Option<u32>, Option<LogitsProcessing>);

#[derive(Clone)]
enum Grammar {
    None,
    /// With the tokens of earlier attempts.
    Compiling(Pending<Compiled>, Vec<u32>),
    /// With the mask for the next token.
    Ready(Box<Constraint>, Vec<u32>),
    /// Its masks take too long for a step, so the request is left out of steps while each is computed.
    Masking(Pending<Result<Vec<u32>, Error>>),
    Masked(Vec<u32>),
}

/// All that needs the tokenizer, moved past the tokens of earlier attempts.
#[derive(Clone)]
struct Compiled {
    constraint: Option<Result<Constraint, Error>>,
    thinking: Option<ThinkingState>,
}

/// Where a grammar goes once it has run into a step's limits.
#[derive(Clone)]
struct Fallback {
    constraint: Arc<Mutex<SlowConstraint>>,
    queue: Queue,
}

#[derive(Clone)]
pub struct LogitsProcessors {
    min_p: f32,
    penalties: Penalties,
    thinking: Option<ThinkingState>,
    grammar: Grammar,
    fallback: Option<Fallback>,
    unpadded_vocab: usize,
}

fn invalid(message: impl ToString) -> Finish {
    Finish::new(FinishReason::Invalid, message.to_string())
}

impl LogitsProcessors {
    pub fn new(request: &Request, unpadded_vocab: usize, compiler: Option<&GrammarCompiler>) -> Result<Self, Finish> {
        let Request { prompt, generated, .. } = request;
        let min_p = request.sampling.map_or(0.0, |sampling| sampling.min_p);
        if !(0.0..=1.0).contains(&min_p) {
            return Err(invalid(format!("min_p must be from 0 to 1, not {min_p}")));
        }
        let penalties =
            Penalties::new(request.penalties.clone().unwrap_or_default(), prompt, unpadded_vocab).map_err(invalid)?;
        let thinking = request
            .thinking
            .clone()
            .map(|budget| ThinkingState::new(budget, unpadded_vocab))
            .transpose()
            .map_err(invalid)?;
        let mut this =
            Self { min_p, penalties, thinking: None, grammar: Grammar::None, fallback: None, unpadded_vocab };
        generated.iter().for_each(|&token| this.penalties.observe(token));
        match compiler {
            Some(compiler) if thinking.is_some() || !request.grammar.is_empty() => {
                this.compile(request, thinking, compiler)?
            }
            _ if !request.grammar.is_empty() => return Err(invalid("this worker takes no grammars")),
            _ => this.thinking = thinking.map(|thinking| thinking.resume(None, generated)),
        }
        Ok(this)
    }

    fn compile(
        &mut self,
        request: &Request,
        thinking: Option<ThinkingState>,
        compiler: &GrammarCompiler,
    ) -> Result<(), Finish> {
        let (lark, stops, generated) =
            (request.grammar.clone(), request.stop_token_ids.clone(), request.generated.clone());
        let constraint = Arc::new(Mutex::new(SlowConstraint::new(lark.clone(), stops.clone())));
        self.fallback = Some(Fallback { constraint, queue: compiler.masks.clone() });
        let pending = compiler.grammars.run(move |grammars| {
            let compile = || {
                let mut constraint = grammars.clone()?.compile(&lark, &stops)?;
                generated.iter().try_for_each(|&token| constraint.accept(token)).map(|()| constraint)
            };
            // A budget is kept even with a tokenizer that grammars cannot use.
            let thinking = thinking.map(|thinking| thinking.resume(grammars.clone().ok(), &generated));
            Compiled { constraint: (!lark.is_empty()).then(compile), thinking }
        });
        self.grammar = Grammar::Compiling(pending.map_err(invalid)?, request.generated.clone());
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        !matches!(self.grammar, Grammar::Compiling(..) | Grammar::Masking(_))
    }

    /// Takes in the grammar or its mask, if that comes within `timeout`. An `Err` ends the request.
    pub fn poll(&mut self, timeout: Duration) -> Result<(), Finish> {
        match &mut self.grammar {
            Grammar::Compiling(pending, generated) => {
                let Some(Compiled { constraint, thinking }) = pending.wait(timeout).map_err(invalid)? else {
                    return Ok(());
                };
                let generated = std::mem::take(generated);
                (self.thinking, self.grammar) = (thinking, Grammar::None);
                constraint.map_or(Ok(()), |constraint| self.advance(constraint.map(Box::new), &generated))
            }
            Grammar::Masking(pending) => {
                let Some(mask) = pending.wait(timeout).map_err(invalid)? else { return Ok(()) };
                self.grammar = Grammar::Masked(self.fitted(mask.map_err(invalid)?)?);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Whether the token that follows this many must wait until they are all known.
    pub fn needs_all_of(&self, output_len: usize) -> bool {
        !matches!(self.grammar, Grammar::None)
            || self.penalties.follow_tokens()
            || self.thinking.as_ref().is_some_and(|thinking| thinking.may_force(output_len))
    }

    pub fn adjustments(&self) -> usize {
        self.penalties.adjustments.len()
    }

    fn mask(&self) -> Option<&Vec<u32>> {
        match &self.grammar {
            Grammar::Ready(_, mask) | Grammar::Masked(mask) => Some(mask),
            _ => None,
        }
    }

    fn allows(&self, id: u32) -> bool {
        (id as usize) < self.unpadded_vocab && self.mask().is_none_or(|mask| LogitsProcessing::mask_has(mask, id))
    }

    /// The token that must follow this many.
    pub fn forced(&self, output_len: usize) -> Option<u32> {
        self.thinking.as_ref().and_then(|thinking| thinking.forced(output_len, |id| self.allows(id)))
    }

    /// For the token that follows this many.
    pub fn next(&self, output_len: usize) -> NextSample {
        let (forced, adjustments) = (self.forced(output_len), self.penalties.adjustments.clone());
        let processing =
            LogitsProcessing { sample_request: 0, adjustments, allowed: self.mask().cloned(), min_p: self.min_p };
        let shapes = forced.is_none() && processing != LogitsProcessing::default();
        (forced, shapes.then_some(processing))
    }

    /// A copy to follow drafts with. They end where a mask would be slow.
    pub fn fork(&self) -> Self {
        Self { fallback: None, ..self.clone() }
    }

    /// `output` ends with a draft. Moves past it, if it could be sampled and the request go on.
    pub fn after_draft(&mut self, output: &[u32]) -> Option<NextSample> {
        let (&token, before) = output.split_last()?;
        let is_possible = self.allows(token) && self.forced(before.len()).is_none_or(|id| id == token);
        (is_possible && self.observe(output).is_ok()).then(|| self.next(output.len()))
    }

    /// `output` ends with a new token, which did not end the request. An `Err` does.
    pub fn observe(&mut self, output: &[u32]) -> Result<(), Finish> {
        let Some(&token) = output.last() else { return Ok(()) };
        self.penalties.observe(token);
        if let Some(thinking) = &mut self.thinking {
            thinking.observe(output);
        }
        match std::mem::replace(&mut self.grammar, Grammar::None) {
            Grammar::None => Ok(()),
            Grammar::Ready(mut constraint, _) => self.advance(constraint.accept(token).map(|()| constraint), output),
            _ => self.mask_slowly(output),
        }
    }

    /// llguidance reports a spent limit in several ways, so every error is tried again. A real one comes back.
    fn advance(&mut self, constraint: Result<Box<Constraint>, Error>, output: &[u32]) -> Result<(), Finish> {
        let Ok((mask, constraint)) = constraint.and_then(|mut it| Ok((it.mask()?, it))) else {
            return self.mask_slowly(output);
        };
        self.grammar = Grammar::Ready(constraint, self.fitted(mask)?);
        Ok(())
    }

    fn mask_slowly(&mut self, output: &[u32]) -> Result<(), Finish> {
        let Fallback { constraint, queue } = self.fallback.clone().ok_or_else(|| invalid("the mask would be slow"))?;
        let output = output.to_vec();
        let pending = queue.run(move |grammars| {
            constraint.lock().unwrap_or_else(PoisonError::into_inner).mask(&*grammars.clone()?, &output)
        });
        self.grammar = Grammar::Masking(pending.map_err(invalid)?);
        Ok(())
    }

    /// A mask is empty only if the grammar is complete and the request has no stop token.
    fn fitted(&self, mut mask: Vec<u32>) -> Result<Vec<u32>, Finish> {
        mask.resize(self.unpadded_vocab.div_ceil(32), 0);
        if LogitsProcessing::allows_any(&mask, self.unpadded_vocab) {
            Ok(mask)
        } else {
            Err(Finish::new(FinishReason::Stop, ""))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_that_outgrows_a_step_is_computed_beside_it_and_after_a_resumption() {
        // Every word of up to twelve letters a and b, the shortest first. "a" is 0 and "b" is 1.
        let word = |number: u32| format!("{number:b}")[1..].replace('0', "a").replace('1', "b");
        let words: Vec<_> = (2..1 << 13).map(word).collect();
        let vocab: Vec<_> = words.iter().enumerate().map(|(id, word)| format!("{word:?}: {id}")).collect();
        let tokenizer = format!(r#"{{"model": {{"vocab": {{{}}}}}, "decoder": {{"type": "Fuse"}}}}"#, vocab.join(","));
        let compiler = GrammarCompiler::start(tokenizer.into_bytes(), words.len()).unwrap();
        let patterns: Vec<_> = (1..=60).map(|number| 16 * number).map(|gap| format!("[ab]*a[ab]{{{gap}}}")).collect();
        let grammar = format!(r#"start: "bbbbbbbbbbbb" /({})/ | "a""#, patterns.join("|"));
        let prefix = words.iter().position(|word| word == "bbbbbbbbbbbb").unwrap() as u32;
        for generated in [vec![], vec![prefix]] {
            let request = Request { grammar: grammar.clone(), generated: generated.clone(), ..Request::default() };
            let mut logits_processors = LogitsProcessors::new(&request, words.len(), Some(&compiler)).unwrap();
            let allowed = |logits_processors: &mut LogitsProcessors| {
                while !logits_processors.is_ready() {
                    logits_processors.poll(Duration::from_secs(1)).unwrap();
                }
                let processing = logits_processors.next(0).1.unwrap();
                (0..words.len() as u32).filter(|&id| processing.allows(id)).count()
            };
            if generated.is_empty() {
                assert_eq!(allowed(&mut logits_processors), 13);
                logits_processors.observe(&[prefix]).unwrap();
            }
            assert_eq!(allowed(&mut logits_processors), words.len());
            assert!(matches!(logits_processors.grammar, Grammar::Masked(_)));
            assert!(logits_processors.fork().after_draft(&[prefix, 0]).is_none());
        }
    }
}
