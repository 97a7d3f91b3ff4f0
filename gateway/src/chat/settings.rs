//! The values of `--reasoning-parser` and `--tool-call-parser`, and the markers of each reasoning format.

use std::str::FromStr;

use super::formats::{CallFormat, FORMATS};
use super::framing::Framing;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Parsers {
    pub reasoning: Parsing<ReasoningFormat>,
    pub tool_calls: Parsing<CallFormat>,
}

/// Parses from `auto`, `off` or a format's name.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Parsing<Format> {
    /// The format is inferred from the chat template.
    #[default]
    Auto,
    /// The markup stays in the reply's text.
    Off,
    Named(Format),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ReasoningFormat {
    /// Between `<think>` and `</think>`.
    Think,
    /// Between `[THINK]` and `[/THINK]`.
    Mistral,
    /// In the `analysis` channel.
    Harmony,
    /// In a message to `self`.
    Atem,
    /// Between `<|channel>thought` and `<channel|>`.
    Gemma,
    /// Between `<mm:think>` and `</mm:think>`.
    MiniMax,
}

impl ReasoningFormat {
    pub(super) fn opener(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Mistral => "[THINK]",
            Self::Harmony => "<|channel|>analysis<|message|>",
            Self::Atem => " to=self<|message|>",
            Self::Gemma => "<|channel>",
            Self::MiniMax => "<mm:think>",
        }
    }

    /// Ordinary text that follows the opener, and is markup too.
    pub(super) fn label(self) -> &'static str {
        if self == Self::Gemma { "thought" } else { "" }
    }

    /// Whether templates put line breaks around the reasoning.
    pub(super) fn is_padded(self) -> bool {
        matches!(self, Self::Think | Self::Gemma)
    }

    /// Whether a reply without reasoning may begin with the closer alone.
    pub(super) fn may_skip(self) -> bool {
        self == Self::MiniMax
    }

    pub(super) fn framing(self) -> Option<Framing> {
        match self {
            Self::Harmony => Some(Framing::Harmony),
            Self::Atem => Some(Framing::Atem),
            _ => None,
        }
    }

    pub(super) fn closer(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Mistral => "[/THINK]",
            Self::Harmony => Framing::Harmony.end(),
            Self::Atem => Framing::Atem.end(),
            Self::Gemma => "<channel|>",
            Self::MiniMax => "</mm:think>",
        }
    }

    /// What takes a model from the middle of its reasoning to where it may answer or call a tool.
    pub(super) fn closing(self) -> &'static str {
        match self {
            Self::Think => "\n</think>\n\n",
            Self::Mistral => "[/THINK]",
            Self::Harmony => "<|end|><|start|>assistant",
            Self::Atem => "<|eom|><|start|>assistant",
            Self::Gemma => "\n<channel|>",
            Self::MiniMax => "</mm:think>",
        }
    }
}

impl FromStr for Parsing<ReasoningFormat> {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        use ReasoningFormat::*;
        let names = [
            ("qwen3", Think),
            ("deepseek_r1", Think),
            ("deepseek_v3", Think),
            ("deepseekv32", Think),
            ("kimi_k2", Think),
            ("glm45", Think),
            ("glm", Think),
            ("minimax_m2", Think),
            ("minimax", Think),
            ("nemotron_v3", Think),
            ("minimax_m3", MiniMax),
            ("gemma4", Gemma),
            ("muse_glimmer", Atem),
            ("mistral", Mistral),
            ("gpt_oss", Harmony),
        ];
        Self::among(&names, name)
    }
}

impl FromStr for Parsing<CallFormat> {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = FORMATS.iter().flat_map(|&format| format.syntax().names.iter().map(move |&name| (name, format)));
        Self::among(&names.collect::<Vec<_>>(), name)
    }
}

impl<Format: Copy> Parsing<Format> {
    fn among(names: &[(&str, Format)], name: &str) -> Result<Self, String> {
        match name.replace('-', "_").as_str() {
            "auto" => Ok(Self::Auto),
            "off" | "none" => Ok(Self::Off),
            name => names.iter().find(|known| known.0 == name).map(|known| Self::Named(known.1)).ok_or_else(|| {
                let names: Vec<_> = names.iter().map(|known| known.0).collect();
                format!("it must be auto, off or one of {}", names.join(", "))
            }),
        }
    }
}
