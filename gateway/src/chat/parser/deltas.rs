//! Collects a reply's deltas, less the whitespace that only sets markup apart.

use std::mem::take;

use super::Delta;
use super::answer_tags::AnswerTags;
use crate::chat::CallFormat;
use crate::chat::formats::Call;

#[derive(Clone, Default)]
pub struct DeltaBuffer {
    deltas: Vec<Delta>,
    /// Absent if no call can come.
    format: Option<CallFormat>,
    several_calls: bool,
    /// The template puts line breaks around reasoning, and will put them back.
    trims_reasoning: bool,
    /// Markup that the reasoning may begin with, and how much of it has come.
    label: (&'static str, usize),
    answer_tags: AnswerTags,
    /// Whitespace that is dropped if markup follows.
    reasoning_gap: String,
    text_gap: String,
    has_reasoning: bool,
    has_text: bool,
    has_calls: bool,
    /// Markup came last, so line breaks at the start of the text belong to it.
    follows_markup: bool,
}

impl DeltaBuffer {
    /// `continues` says that the reply carries on from text in the prompt.
    pub fn new(
        format: Option<CallFormat>,
        several_calls: bool,
        trims_reasoning: bool,
        continues: bool,
        answer_tags: AnswerTags,
    ) -> Self {
        Self { format, several_calls, trims_reasoning, answer_tags, has_reasoning: continues, ..Self::default() }
    }

    pub fn drain(&mut self) -> Vec<Delta> {
        take(&mut self.deltas)
    }

    pub fn is_full(&self) -> bool {
        self.has_calls && !self.several_calls
    }

    pub fn expect_label(&mut self, label: &'static str) {
        self.label = (label, 0);
    }

    pub fn reasoning(&mut self, text: &str) {
        let (label, seen) = take(&mut self.label);
        match text.strip_prefix(&label[seen..]) {
            Some(rest) => self.thought(rest),
            None if label[seen..].starts_with(text) => self.label = (label, seen + text.len()),
            None => self.thought(&[&label[..seen], text].concat()),
        }
    }

    fn thought(&mut self, text: &str) {
        let text = if self.trims_reasoning && !self.has_reasoning { text.trim_start_matches('\n') } else { text };
        let kept = if self.trims_reasoning { text.trim_end_matches('\n') } else { text };
        if !kept.is_empty() {
            self.deltas.push(Delta::Reasoning(take(&mut self.reasoning_gap) + kept));
            self.has_reasoning = true;
        }
        self.reasoning_gap += &text[kept.len()..];
    }

    pub fn close_reasoning(&mut self) {
        self.reasoning_gap.clear();
        self.follows_markup = self.trims_reasoning;
    }

    pub fn text(&mut self, text: &str) {
        if !self.answer_tags.is_active() {
            return self.answer(text);
        }
        let text = self.answer_tags.push(text);
        self.answer(&text);
    }

    fn flush_answer_tags(&mut self) {
        let text = self.answer_tags.flush();
        self.answer(&text);
    }

    fn answer(&mut self, text: &str) {
        if self.is_full() {
            return;
        }
        let text = if self.follows_markup && !self.has_text { text.trim_start_matches('\n') } else { text };
        let kept = if self.format.is_some() { text.trim_end() } else { text };
        if !kept.is_empty() {
            self.deltas.push(Delta::Text(take(&mut self.text_gap) + kept));
            (self.has_text, self.follows_markup) = (true, false);
        }
        self.text_gap += &text[kept.len()..];
    }

    /// Sets what comes next apart from earlier text or reasoning, of which a reply can have several messages.
    pub fn new_message(&mut self, is_reasoning: bool) {
        match is_reasoning {
            true if self.has_reasoning => self.reasoning_gap = "\n\n".into(),
            false if self.has_text => self.text_gap += "\n\n",
            _ => {}
        }
    }

    pub fn calls(&mut self, calls: Vec<Call>) {
        let Some(format) = self.format else { return };
        self.flush_answer_tags();
        for Call { name, arguments, .. } in calls.into_iter().take(if self.several_calls { usize::MAX } else { 1 }) {
            self.deltas.extend([Delta::Call { id: format.new_id(&name), name }, Delta::Arguments(arguments)]);
        }
        self.text_gap.clear();
        (self.has_calls, self.follows_markup) = (true, true);
    }

    pub fn flush(&mut self) {
        self.flush_answer_tags();
        let (reasoning, text) = (take(&mut self.reasoning_gap), take(&mut self.text_gap));
        self.deltas.extend((!reasoning.is_empty()).then_some(Delta::Reasoning(reasoning)));
        let follows_call = self.has_calls && self.follows_markup;
        self.deltas.extend((!text.is_empty() && !follows_call).then_some(Delta::Text(text)));
    }
}
