//! Closes a block of reasoning once its budget is spent.

use spillway_proto::ThinkingBudget;

#[derive(Clone)]
pub struct Thinking {
    budget: ThinkingBudget,
    opened: bool,
    closed: bool,
    /// How many of the closing tokens have come in a row.
    progress: usize,
}

impl Thinking {
    pub fn new(budget: ThinkingBudget, drawable: usize) -> Result<Self, String> {
        if budget.closer.is_empty() || budget.closing.iter().any(|&id| id as usize >= drawable) {
            return Err("a thinking budget needs a closer, and closing tokens within the vocabulary".into());
        }
        Ok(Self { opened: budget.opener.is_empty(), closed: false, progress: 0, budget })
    }

    /// The token that should follow this many drawn ones.
    pub fn due(&self, drawn: usize) -> Option<u32> {
        self.budget.closing.get(self.progress).copied().filter(|_| self.opened && self.may_force(drawn))
    }

    pub fn may_force(&self, drawn: usize) -> bool {
        drawn >= self.budget.tokens as usize
            && if self.progress > 0 { self.progress < self.budget.closing.len() } else { !self.closed }
    }

    /// `output` ends with the new token. If that is not the one due, as a grammar may decide, closing starts over.
    pub fn observe(&mut self, output: &[u32]) {
        let due = self.due(output.len() - 1);
        self.progress = if due.as_ref() == output.last() { self.progress + 1 } else { 0 };
        self.closed |=
            self.progress == self.budget.closing.len() || self.opened && output.ends_with(&self.budget.closer);
        self.opened |= output.ends_with(&self.budget.opener);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What comes of a model that wants to say `wish`, with 1 as the opener and 2 as the closer.
    fn output(tokens: u32, opener: &[u32], wish: &[u32]) -> Vec<u32> {
        let budget = ThinkingBudget { tokens, opener: opener.into(), closer: vec![2], closing: vec![8, 2, 9] };
        let (mut thinking, mut output) = (Thinking::new(budget, 10).unwrap(), Vec::new());
        for &token in wish {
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
}
