//! Finds stop strings in text that arrives in pieces.

pub struct StopStrings {
    stops: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
    found: Option<String>,
}

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new(), found: None }
    }

    /// The text that is now safe to show, and whether a stop string followed it.
    ///
    /// The stop string that ends first wins, so the result does not depend on how the text was cut.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let mut text = self.flush() + piece;
        if self.stops.is_empty() {
            return (text, false);
        }
        let found = self.stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        if let Some((end, start)) = found {
            self.found = Some(text[start..end].into());
            text.truncate(start);
            return (text, true);
        }
        let mut starts = text.char_indices().map(|(start, _)| start);
        if let Some(start) = starts.find(|&start| self.stops.iter().any(|stop| stop.starts_with(&text[start..]))) {
            self.held = text.split_off(start);
        }
        (text, false)
    }

    /// The stop string that ended the text, if one has.
    pub fn found(&self) -> Option<&str> {
        self.found.as_deref()
    }

    /// What was held back, for when no more text will follow.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Grows the text a character at a time until it ends in a stop string.
    fn by_definition(text: &str, stops: &[String]) -> (String, bool) {
        let mut seen = String::new();
        for letter in text.chars() {
            seen.push(letter);
            if let Some(before) = stops.iter().filter_map(|stop| seen.strip_suffix(stop)).min_by_key(|s| s.len()) {
                return (before.into(), true);
            }
        }
        (seen, false)
    }

    #[test]
    fn the_result_does_not_depend_on_the_cuts() {
        proptest!(seeded(), |(pieces in vec("[ab好]{0,4}", 0..10), stops in vec("[ab好]{1,5}", 0..4))| {
            let mut finder = StopStrings::new(stops.clone());
            let (mut shown, mut stopped) = (String::new(), false);
            for piece in &pieces {
                let (text, stop) = finder.push(piece);
                shown += &text;
                stopped = stop;
                if stop {
                    break;
                }
            }
            prop_assert_eq!((shown + &finder.flush(), stopped), by_definition(&pieces.concat(), &stops));
        });
    }

    #[test]
    fn only_a_possible_beginning_is_held_back() {
        let mut finder = StopStrings::new(vec!["END".into()]);
        assert_eq!(finder.push("the EN"), ("the ".into(), false));
        assert_eq!(finder.push("TRY"), ("ENTRY".into(), false));
    }
}
