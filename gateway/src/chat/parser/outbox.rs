//! Collects a reply's pieces, less the whitespace that only sets markup apart.

use std::mem::take;

use super::Piece;
use super::calls::Call;
use super::wrapper::Wrapper;
use crate::chat::{CallFormat, tools};

#[derive(Clone, Default)]
pub struct Outbox {
    pieces: Vec<Piece>,
    /// Absent if no call can come.
    format: Option<CallFormat>,
    several_calls: bool,
    /// The template puts line breaks around reasoning, and will put them back.
    trims_reasoning: bool,
    wrapper: Wrapper,
    /// Whitespace that is dropped if markup follows.
    reasoning_gap: String,
    text_gap: String,
    has_reasoning: bool,
    has_text: bool,
    has_calls: bool,
    /// Markup came last, so line breaks at the start of the text belong to it.
    follows_markup: bool,
}

impl Outbox {
    /// `continues` says that the reply carries on from text in the prompt.
    pub fn new(
        format: Option<CallFormat>,
        several_calls: bool,
        trims_reasoning: bool,
        continues: bool,
        wrapper: Wrapper,
    ) -> Self {
        Self { format, several_calls, trims_reasoning, wrapper, has_reasoning: continues, ..Self::default() }
    }

    pub fn drain(&mut self) -> Vec<Piece> {
        take(&mut self.pieces)
    }

    pub fn is_full(&self) -> bool {
        self.has_calls && !self.several_calls
    }

    pub fn reasoning(&mut self, text: &str) {
        let text = if self.trims_reasoning && !self.has_reasoning { text.trim_start_matches('\n') } else { text };
        let kept = if self.trims_reasoning { text.trim_end_matches('\n') } else { text };
        if !kept.is_empty() {
            self.pieces.push(Piece::Reasoning(take(&mut self.reasoning_gap) + kept));
            self.has_reasoning = true;
        }
        self.reasoning_gap += &text[kept.len()..];
    }

    pub fn close_reasoning(&mut self) {
        self.reasoning_gap.clear();
        self.follows_markup = self.trims_reasoning;
    }

    pub fn text(&mut self, text: &str) {
        if !self.wrapper.is_active() {
            return self.answer(text);
        }
        let text = self.wrapper.push(text);
        self.answer(&text);
    }

    fn flush_wrapper(&mut self) {
        let text = self.wrapper.flush();
        self.answer(&text);
    }

    fn answer(&mut self, text: &str) {
        if self.is_full() {
            return;
        }
        let text = if self.follows_markup && !self.has_text { text.trim_start_matches('\n') } else { text };
        let kept = if self.format.is_some() { text.trim_end() } else { text };
        if !kept.is_empty() {
            self.pieces.push(Piece::Text(take(&mut self.text_gap) + kept));
            (self.has_text, self.follows_markup) = (true, false);
        }
        self.text_gap += &text[kept.len()..];
    }

    /// Sets what comes next apart from earlier text or reasoning, of which Harmony can have several messages.
    pub fn new_message(&mut self, is_reasoning: bool) {
        match is_reasoning {
            true if self.has_reasoning => self.reasoning_gap = "\n\n".into(),
            false if self.has_text => self.text_gap += "\n\n",
            _ => {}
        }
    }

    pub fn calls(&mut self, calls: Vec<Call>) {
        let Some(format) = self.format else { return };
        self.flush_wrapper();
        for Call { name, arguments, .. } in calls.into_iter().take(if self.several_calls { usize::MAX } else { 1 }) {
            self.pieces.extend([Piece::Call { id: tools::new_id(format), name }, Piece::Arguments(arguments)]);
        }
        self.text_gap.clear();
        (self.has_calls, self.follows_markup) = (true, true);
    }

    pub fn flush(&mut self) {
        self.flush_wrapper();
        let (reasoning, text) = (take(&mut self.reasoning_gap), take(&mut self.text_gap));
        self.pieces.extend((!reasoning.is_empty()).then_some(Piece::Reasoning(reasoning)));
        let follows_call = self.has_calls && self.follows_markup;
        self.pieces.extend((!text.is_empty() && !follows_call).then_some(Piece::Text(text)));
    }
}
