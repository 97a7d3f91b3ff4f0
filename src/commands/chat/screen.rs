//! Writes answers to standard output, and all else dimmed to standard error. No text can steer the terminal.

use std::io::{self, IsTerminal, Write};

/// One reply. Dropping it ends the line that it was on.
#[derive(Default)]
pub struct Screen {
    in_reasoning: bool,
    line_open: bool,
}

impl Screen {
    pub fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.end_line();
            self.in_reasoning = true;
            dim(text);
        }
    }

    pub fn answer(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.in_reasoning) {
            dim("\n\n");
        }
        self.line_open = !text.ends_with('\n');
        let mut out = io::stdout().lock();
        out.write_all(sanitize(text).as_bytes())?;
        out.flush()
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.line_open) {
            crate::common::report::say("");
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.end_line();
        if self.in_reasoning {
            dim("\n");
        }
    }
}

/// A line that is no part of an answer.
pub fn note(text: &str) {
    dim(text);
    let _ = writeln!(io::stderr());
}

fn dim(text: &str) {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    let styled = io::stderr().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb";
    let text = if styled { format!("\x1b[2m{}\x1b[0m", sanitize(text)) } else { sanitize(text) };
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Shows control characters by their pictures, such as ␛. A pipe is no exception, as it may end at a terminal.
fn sanitize(text: &str) -> String {
    const PICTURES: u32 = 0x2400;
    let shown = |c: char| match c {
        '\n' | '\t' => Some(c),
        '\r' => None,
        ..' ' => char::from_u32(PICTURES + u32::from(c)),
        // These two make text read in another order than it is written.
        '\u{7f}'..='\u{9f}' | '\u{202d}' | '\u{202e}' => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(c),
    };
    text.chars().filter_map(shown).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_all_control_characters_only_line_feed_and_tab_pass() {
        let shown = sanitize(&String::from_iter('\0'..=char::MAX));
        assert_eq!(shown.matches(char::is_control).collect::<String>(), "\t\n");
        assert_eq!(sanitize("\x1b[2J你好 👩‍💻\r\n"), "␛[2J你好 👩‍💻\n");
    }
}
