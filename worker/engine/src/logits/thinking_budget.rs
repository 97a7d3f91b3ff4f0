//! The thinking budget: forces the tokens that close a block of reasoning once its budget is spent.

use std::sync::Arc;

use spillway_grammar::{BlockState, Grammars, ReasoningBlock};
use spillway_proto::ThinkingBudget;

#[derive(Clone)]
pub struct ThinkingState {
    budget: ThinkingBudget,
    /// For the text of tokens. Without it no closer counts as quoted.
    grammars: Option<Arc<Grammars>>,
    block: ReasoningBlock,
    opened: bool,
    closed: bool,
    /// How many of the closing tokens have come in a row.
    progress: usize,
}

impl ThinkingState {
    pub fn new(budget: ThinkingBudget, unpadded_vocab: usize) -> Result<Self, String> {
        if budget.closer.is_empty() || budget.closing.iter().any(|&id| id as usize >= unpadded_vocab) {
            return Err("a thinking budget needs a closer, and closing tokens within the vocabulary".into());
        }
        let (opened, block) = (budget.opener.is_empty(), ReasoningBlock::default());
        Ok(Self { budget, grammars: None, block, opened, closed: false, progress: 0 })
    }

    /// Moves past the tokens of earlier attempts.
    pub fn resume(mut self, grammars: Option<Arc<Grammars>>, generated: &[u32]) -> Self {
        self.grammars = grammars;
        (1..=generated.len()).for_each(|output_len| self.observe(&generated[..output_len]));
        self
    }

    /// The token to follow this many generated ones. A grammar that allows no closer has left the reasoning.
    pub fn forced(&self, output_len: usize, allows: impl Fn(u32) -> bool) -> Option<u32> {
        self.due(output_len).filter(|&id| allows(id) && (self.progress > 0 || allows(self.budget.closer[0])))
    }

    /// Nothing is due while a closer is in doubt, as it may have ended the block.
    fn due(&self, output_len: usize) -> Option<u32> {
        let is_open = self.opened && (self.progress > 0 || self.block.state() == BlockState::Open);
        self.budget.closing.get(self.progress).copied().filter(|_| is_open && self.may_force(output_len))
    }

    pub fn may_force(&self, output_len: usize) -> bool {
        output_len >= self.budget.tokens as usize
            && if self.progress > 0 { self.progress < self.budget.closing.len() } else { !self.closed }
    }

    /// `output` ends with the new token. If that is not the one due, as a grammar may decide, closing starts over.
    pub fn observe(&mut self, output: &[u32]) {
        let ThinkingBudget { opener, closer, closing, .. } = &self.budget;
        let due = self.due(output.len() - 1);
        self.progress = if due.as_ref() == output.last() { self.progress + 1 } else { 0 };
        if self.opened && output.ends_with(closer) {
            self.block.closer();
            self.closed |= self.progress > 0;
        } else if let (true, Some(grammars), Some(&token)) =
            (self.opened && !self.closed, &self.grammars, output.last())
        {
            self.block.text(grammars.bytes(token));
            // Harmony's closer is meant, even in a quote, if the next message begins.
            self.closed |=
                closing.starts_with(closer) && closing.get(..=closer.len()).is_some_and(|it| output.ends_with(it));
        }
        self.closed |= self.progress == closing.len() || self.block.state() == BlockState::Closed;
        self.opened |= output.ends_with(opener);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What comes of a model that wants to say `intended`, with 1 as the opener and 2 as the closer.
    fn output(tokens: u32, opener: &[u32], intended: &[u32]) -> Vec<u32> {
        let budget = ThinkingBudget { tokens, opener: opener.into(), closer: vec![2], closing: vec![8, 2, 9] };
        let tokenizer = br#"{"model": {"vocab": {"`": 3, "```": 4, "a": 5, "\n": 8}}, "decoder": {"type": "Fuse"}}"#;
        let grammars = Arc::new(Grammars::new(tokenizer, 10).unwrap());
        let (mut thinking, mut output) =
            (ThinkingState::new(budget, 10).unwrap().resume(Some(grammars), &[]), Vec::new());
        for &token in intended {
            output.push(thinking.due(output.len()).unwrap_or(token));
            thinking.observe(&output);
        }
        output
    }

    #[test]
    fn only_a_block_that_is_still_open_is_closed_and_only_once() {
        assert_eq!(output(2, &[1], &[1, 5, 5, 5, 5, 5, 1, 5]), [1, 5, 8, 2, 9, 5, 1, 5]);
        assert_eq!(output(0, &[], &[5; 5]), [8, 2, 9, 5, 5]);
        assert_eq!(output(0, &[1], &[5, 1, 5, 5, 5, 5]), [5, 1, 8, 2, 9, 5]);
        assert_eq!(output(3, &[1], &[1, 5, 2, 5, 5]), [1, 5, 2, 5, 5]);
        assert_eq!(output(1, &[1], &[5; 4]), [5; 4]);
    }

    #[test]
    fn a_quoted_closer_does_not_end_the_budget_and_an_unclosed_quote_does_not_outlast_it() {
        // 3 is a backtick, 4 a fence and 8 a line break.
        assert_eq!(output(4, &[], &[3, 2, 3, 5, 5, 5, 5, 5]), [3, 2, 3, 5, 8, 2, 9, 5]);
        assert_eq!(output(3, &[], &[4, 8, 2, 8, 4, 8, 5, 5, 5, 5]), [4, 8, 2, 8, 4, 8, 8, 2, 9, 5]);
        assert_eq!(output(3, &[], &[4, 8, 5, 5, 5, 5, 8, 4, 8, 5]), [4, 8, 5, 8, 2, 9, 8, 4, 8, 5]);
        for unclosed in [[3, 5, 2, 8, 5, 5], [4, 8, 2, 8, 5, 5]] {
            assert_eq!(output(4, &[], &unclosed), unclosed);
        }
    }
}
