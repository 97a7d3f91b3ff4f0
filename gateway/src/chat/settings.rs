//! The values of `--reasoning-parser` and `--tool-call-parser`.

use std::str::FromStr;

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
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallFormat {
    /// A JSON object between `<tool_call>` tags, as Qwen3 writes it.
    Hermes,
    /// `<function=NAME>` and `<parameter=KEY>` between `<tool_call>` tags, as Qwen3.5 writes them.
    Tags,
    /// A message to `functions.NAME`.
    Harmony,
    /// A JSON array after `<|tool_call|>`.
    Granite,
    /// After `[TOOL_CALLS]`, a JSON array or `NAME[ARGS]{...}`.
    Mistral,
    /// The whole reply is a JSON object with `name` and `parameters`.
    Llama,
}

impl FromStr for Parsing<ReasoningFormat> {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        use ReasoningFormat::*;
        let names = [("qwen3", Think), ("deepseek_r1", Think), ("mistral", Mistral), ("gpt_oss", Harmony)];
        Self::among(&names, name)
    }
}

impl FromStr for Parsing<CallFormat> {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        use CallFormat::*;
        let names = [
            ("hermes", Hermes),
            ("qwen", Hermes),
            ("qwen25", Hermes),
            ("qwen3_coder", Tags),
            ("gpt_oss", Harmony),
            ("granite", Granite),
            ("mistral", Mistral),
            ("llama3", Llama),
        ];
        Self::among(&names, name)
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
