//! Text that is held until its meaning is known.

use super::lexer::Unit;

/// It remembers which of its letters were marks, so that a part of it can be read again.
#[derive(Clone, Default)]
pub struct Markup {
    pub text: String,
    /// Each with its offset.
    pub marks: Vec<(usize, &'static str)>,
}

impl Markup {
    pub fn push(&mut self, unit: &Unit) {
        if let Unit::Mark(mark) = unit {
            self.marks.push((self.text.len(), mark));
        }
        self.text += unit.as_str();
    }

    pub fn ends_with_mark(&self, mark: &str) -> bool {
        self.marks.last().is_some_and(|&(at, last)| last == mark && self.text[at..].trim_end() == mark)
    }

    /// Takes off what follows the offset, which is not inside a mark.
    pub fn split_off(&mut self, offset: usize) -> Vec<Unit> {
        let text = |text: &str| (!text.is_empty()).then(|| Unit::Text(text.into()));
        let (mut units, mut done) = (Vec::new(), offset);
        for (at, mark) in self.marks.split_off(self.marks.partition_point(|&(at, _)| at < offset)) {
            units.extend(text(&self.text[done..at]));
            units.push(Unit::Mark(mark));
            done = at + mark.len();
        }
        units.extend(text(&self.text[done..]));
        self.text.truncate(offset);
        units
    }
}
