//! Replies that are a row of messages, whose headers say whether each is reasoning, text or a call.

use super::Tool;

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
/// What stands before each of the model's messages.
pub const ASSISTANT: &str = "<|start|>assistant";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Framing {
    /// gpt-oss's, with channels.
    Harmony,
    /// Muse-Glimmer's, with recipients alone.
    Atem,
}

/// What a message is that calls no tool.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reasoning,
    /// Text for the user, which no other message should follow.
    Final,
    /// Text for the user, such as before a call.
    Commentary,
    Unknown,
}

impl Framing {
    /// Ends a message that another follows.
    pub const fn end(self) -> &'static str {
        match self {
            Self::Harmony => "<|end|>",
            Self::Atem => "<|eom|>",
        }
    }

    pub fn turn_ends(self) -> &'static [&'static str] {
        match self {
            Self::Harmony => &["<|return|>", "<|call|>"],
            Self::Atem => &["<|eot|>"],
        }
    }

    pub fn markers(self) -> Vec<&'static str> {
        let channels = (self == Self::Harmony).then_some([CHANNEL, CONSTRAIN]);
        [START, MESSAGE, self.end()].into_iter().chain(channels.into_iter().flatten()).collect()
    }

    /// The headers of reasoning, of commentary and of the answer.
    pub fn headers(self) -> [&'static str; 3] {
        match self {
            Self::Harmony => ["<|channel|>analysis", "<|channel|>commentary", "<|channel|>final"],
            Self::Atem => [" to=self", " to=user", " to=user"],
        }
    }

    /// The words of a header that name no tool.
    fn keywords(self) -> &'static [&'static str] {
        match self {
            Self::Harmony => &["assistant", "to=assistant", "to=", "analysis", "commentary", "final", "json", "code"],
            Self::Atem => &["assistant", "to=assistant", "to=", "to=self", "to=user"],
        }
    }

    pub fn has_only_keywords(self, header: &str) -> bool {
        words(header).all(|word| self.keywords().contains(&word))
    }

    /// Where a call's arguments begin in a header that lacks its `<|message|>`.
    pub fn arguments_start(self, header: &str) -> Option<usize> {
        header.find(if self == Self::Harmony { "{" } else { "<atem:" })
    }

    /// A call's header and its content.
    pub fn split(self, message: &str) -> Option<(&str, &str)> {
        let marked = message.split_once(MESSAGE).filter(|(header, _)| self.arguments_start(header).is_none());
        marked.or_else(|| Some(message.split_at(self.arguments_start(message)?)))
    }

    pub fn purpose(self, header: &str) -> Purpose {
        let has = |wanted| words(header).any(|word| word == wanted);
        match self {
            _ if words(header).any(|word| word.starts_with("to=") && !self.keywords().contains(&word)) => {
                Purpose::Unknown
            }
            Self::Harmony if has("final") => Purpose::Final,
            Self::Harmony if has("analysis") => Purpose::Reasoning,
            Self::Harmony if has("commentary") => Purpose::Commentary,
            Self::Atem if has("to=self") => Purpose::Reasoning,
            _ if self.has_only_keywords(header) => Purpose::Commentary,
            _ => Purpose::Unknown,
        }
    }

    /// The one tool that the header names: after `to=`, or else anywhere, if the request lists it.
    pub fn recipient<'a>(self, header: &'a str, tools: &[Tool]) -> Option<&'a str> {
        let is_final = words(header).any(|word| word == "final");
        let mut names = words(header).filter(|word| !self.keywords().contains(word)).filter_map(|word| {
            let addressed = word.strip_prefix("to=");
            let name = addressed.unwrap_or(word);
            let is_listed = |name: &&str| tools.iter().any(|tool| tool.name == *name);
            let misspelt = name.strip_prefix("function.").filter(|bare| is_listed(bare) && !is_listed(&name));
            let name = name.strip_prefix("functions.").or(misspelt).filter(|_| self == Self::Harmony).unwrap_or(name);
            (addressed.is_some() || !is_final && is_listed(&name)).then_some(name)
        });
        let first = names.next()?;
        names.all(|name| name == first).then_some(first)
    }
}

/// A header's words, in whatever order and under whichever markers.
fn words(header: &str) -> impl Iterator<Item = &str> {
    let between_markers = header.split("<|").map(|part| part.split_once("|>").map_or(part, |(_, after)| after));
    let words = between_markers.flat_map(str::split_whitespace);
    words.map(|word| word.trim_end_matches(['?', '!', ',', ';', ':', '.'])).filter(|word| !word.is_empty())
}
