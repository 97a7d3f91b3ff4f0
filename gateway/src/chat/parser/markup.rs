//! Text that is held until its meaning is known.

use super::lexer::Lexeme;

/// It remembers which of its letters were markers, so that a part of it can be read again.
#[derive(Clone, Default)]
pub struct Markup {
    pub text: String,
    /// Each with its offset.
    pub markers: Vec<(usize, &'static str)>,
}

impl Markup {
    pub fn push(&mut self, lexeme: &Lexeme) {
        if let Lexeme::Marker(marker) = lexeme {
            self.markers.push((self.text.len(), marker));
        }
        self.text += lexeme.as_str();
    }

    pub fn ends_with_marker(&self, marker: &str) -> bool {
        self.markers.last().is_some_and(|&(at, last)| last == marker && self.text[at..].trim_end() == marker)
    }

    /// Takes off what follows the offset, which is not inside a marker.
    pub fn split_off(&mut self, offset: usize) -> Vec<Lexeme> {
        let text = |text: &str| (!text.is_empty()).then(|| Lexeme::Text(text.into()));
        let (mut lexemes, mut done) = (Vec::new(), offset);
        for (at, marker) in self.markers.split_off(self.markers.partition_point(|&(at, _)| at < offset)) {
            lexemes.extend(text(&self.text[done..at]));
            lexemes.push(Lexeme::Marker(marker));
            done = at + marker.len();
        }
        lexemes.extend(text(&self.text[done..]));
        self.text.truncate(offset);
        lexemes
    }
}
