//! Reads a call in which tags are dropped, misspelt or mixed up.
//!
//! Its texts are the name and then keys and values in turn, with two tags between each two. So it has one reading if no
//! value holds a tag, the schema knows every key, and every text has its right tags on one side at least.

use std::sync::LazyLock;

use regex_automata::meta::Regex;

use super::{KEY, KEY_END, Reading, VALUE, VALUE_END};
use crate::chat::Tool;
use crate::chat::formats::CallText;
use crate::chat::formats::common::tags::MAX_TYPOS;
use crate::chat::formats::common::tags::typos::{before_closer, ends_in_fence, leads_mention, regex, spellings};
use crate::chat::formats::hermes::{CLOSER, OPENER};
use crate::chat::schema::Schema;

fn words() -> String {
    let spelled = [spellings("arg_key", "arg_key"), spellings("arg_val", "arg_value")].join("|");
    // No other tag is near these, so more than letters may have slipped in.
    format!("(?:{})", spelled.replace("[a-z]", "[a-z /_]"))
}

static TAG: LazyLock<Regex> = LazyLock::new(|| regex(&format!(r"< ?[\\/]? ?{}[ /]*>", words())));
/// What is left of a tag whose edge was lost, where a text and the tag cannot be told apart.
static REMNANT: LazyLock<Regex> = LazyLock::new(|| regex(&format!(r"[</]{0}|{0}>", words())));

/// A text, with the tags between it and the next.
struct Piece<'a> {
    text: &'a str,
    tags: Vec<&'a str>,
}

pub fn as_meant<'a, 'b>(
    CallText { body, has_closer, .. }: CallText<'a>,
    line_break: &str,
    listed: impl Fn(&str) -> Option<&'b Tool>,
) -> Option<Reading<'a>> {
    let pieces = pieces(body)?;
    let (name, arguments) = (pieces[0].text.trim(), pieces[1..].as_chunks::<2>());
    let schema = Schema::of(listed(name).filter(|tool| !tool.is_constrained() && arguments.1.is_empty())?);
    let expected = |index: usize| match index {
        0 => &[KEY][..],
        _ if index % 2 == 1 => &[KEY_END, VALUE],
        _ if index + 1 < pieces.len() => &[VALUE_END, KEY],
        _ => &[VALUE_END],
    };
    let slips = pieces.iter().enumerate().map(|(index, piece)| has_slip(&piece.tags, expected(index)));
    let slips: Vec<bool> = slips.collect::<Option<_>>()?;
    let is_foreign = |text: &str| REMNANT.is_match(text) || text.contains(OPENER) || text.contains(CLOSER);
    // With no closer of any kind, the last value may be unfinished.
    let is_finished = has_closer || slips.last() == Some(&false);
    if !is_finished
        || arguments.0.is_empty()
        || slips.windows(2).any(|pair| pair == [true; 2])
        || slips.iter().filter(|&&slip| slip).count() > MAX_TYPOS
        || pieces.iter().any(|piece| is_foreign(piece.text))
    {
        return None;
    }
    let field = |[key, value]: &[Piece<'a>; 2]| {
        let (name, mut text) = (key.text.trim(), value.text);
        if key.tags == [KEY_END] {
            text = text.strip_prefix(line_break).unwrap_or(text);
        }
        if value.tags.first() != Some(&VALUE_END)
            && (ends_in_fence(text) || leads_mention(text) && !value.tags.is_empty())
        {
            return None;
        }
        if value.tags.is_empty() || value.tags == [KEY] {
            text = before_closer(text.strip_suffix(line_break).unwrap_or(text), name, |_| false)?;
        }
        schema.describes(name).then_some((name, text))
    };
    Some((name, arguments.0.iter().map(field).collect::<Option<_>>()?))
}

/// A blank is a text only between a value's own tags.
fn pieces(body: &str) -> Option<Vec<Piece<'_>>> {
    let (mut pieces, mut done) = (Vec::<Piece>::new(), 0);
    for place in TAG.find_iter(body).map(|found| found.range()).chain(std::iter::once(body.len()..body.len())) {
        let (text, tag) = (&body[done..place.start], &body[place.clone()]);
        let is_value = tag == VALUE_END && pieces.last().is_some_and(|last| last.tags.last() == Some(&VALUE));
        // Before 4.7 the name has a line of its own.
        let (name, rest) = text.trim_start().split_once('\n').filter(|_| done == 0).unzip();
        pieces.extend(name.map(|text| Piece { text, tags: Vec::new() }));
        let text = rest.unwrap_or(text);
        pieces.extend((is_value || !text.trim().is_empty()).then_some(Piece { text, tags: Vec::new() }));
        pieces.last_mut()?.tags.extend((!tag.is_empty()).then_some(tag));
        done = place.end;
    }
    Some(pieces)
}

/// Whether one tag is dropped or wrong. Absent if more is amiss.
fn has_slip(found: &[&str], expected: &[&str]) -> Option<bool> {
    let wrong = found.iter().zip(expected).filter(|(found, expected)| found != expected).count();
    match expected.len().checked_sub(found.len())? {
        0 if wrong < 2 => Some(wrong == 1),
        1 if found.iter().all(|tag| expected.contains(tag)) => Some(true),
        _ => None,
    }
}
