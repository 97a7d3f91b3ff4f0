//! Tool-call formats. Each file has one format's detection, parser and grammar, and `FORMATS` registers it.
//!
//! The streaming parser finds a call by the markers in its format's [`Syntax`], and hands it over once it is whole.

mod atem;
mod common;
mod deepseek;
mod dsml;
mod gemma;
mod glm;
mod granite;
pub mod harmony;
mod hermes;
mod kimi;
mod llama;
mod minimax;
mod minimax_m3;
mod mistral;
mod qwen3_coder;

use std::fmt;
use std::ops::Deref;

use serde_json::Value;
use spillway_grammar::Error;

use self::common::{json, random_letters};
use super::Tool;
use super::framing::Framing;
use super::grammar::{Rules, Strictness};

/// The first whose signs a template has is that template's.
pub const FORMATS: &[CallFormat] = &[
    CallFormat(&harmony::Harmony),
    CallFormat(&atem::Atem),
    CallFormat(&gemma::Gemma),
    CallFormat(&dsml::Dsml),
    CallFormat(&deepseek::V3),
    CallFormat(&deepseek::V3_1),
    CallFormat(&kimi::Kimi),
    CallFormat(&minimax_m3::MiniMaxM3),
    CallFormat(&minimax::MiniMax),
    CallFormat(&qwen3_coder::Qwen3Coder),
    CallFormat(&glm::GLM_4_5),
    CallFormat(&glm::GLM_4_7),
    CallFormat(&mistral::Mistral),
    CallFormat(&granite::Granite),
    CallFormat(&hermes::Hermes),
    CallFormat(&llama::Llama),
];

/// What a format is called, how it is detected, and the markers by which its calls are found.
pub struct Syntax {
    /// For `--tool-call-parser`.
    pub names: &'static [&'static str],
    /// A chat template in this format has all of these in its source.
    pub signs: &'static [&'static str],
    /// Each opens a call, or a section of calls. Grammars ask for the first.
    pub openers: &'static [&'static str],
    /// Without one, a call runs to the next opener or to the end of the reply.
    pub closer: Option<&'static str>,
    /// The markers inside a call. A special token that is not listed is dropped from the call's text.
    pub inner_markers: &'static [&'static str],
    /// The inner markers with which a call may begin in mid-text, when the model has left out its opener.
    pub body_openers: &'static [&'static str],
    /// A Lark regex for the start of a reply that would be read as a call with no opener.
    pub bare_start: Option<&'static str>,
    /// To leave out the opener is no typo.
    pub is_opener_optional: bool,
    /// Tokens that end the turn after a call, beside the one that ends an answer.
    pub stop_markers: &'static [&'static str],
    /// At the start of the answer, a call whose opener is left out is known by its tool's name.
    pub begins_with_name: bool,
    /// If the whole reply is messages, a call is known by its header and not by an opener.
    pub(super) framing: Option<Framing>,
}

impl Syntax {
    const DEFAULT: Self = Self {
        names: &[],
        signs: &[],
        openers: &[],
        closer: None,
        inner_markers: &[],
        body_openers: &[],
        bare_start: None,
        is_opener_optional: false,
        stop_markers: &[],
        begins_with_name: false,
        framing: None,
    };
}

pub trait Format: Sync {
    fn syntax(&self) -> &'static Syntax;

    /// Whether a body that begins with `head`, less its whitespace, can be a call. Absent if it is too short to tell.
    /// What cannot is streamed as text at once.
    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool>;

    /// Follows one call as it arrives.
    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(json::Scanner::default())
    }

    /// The calls that the body begins with, and the text after them. Absent unless it has exactly one reading.
    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)>;

    /// The grammar of one call to `tool`.
    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error>;

    /// The grammar of all that follows a reply's first opener, given the rule for one `call`.
    fn calls_grammar(&self, _rules: &Rules, call: &str, _several: bool) -> String {
        call.into()
    }

    /// Calls, as `{name, arguments}`, the way the model writes them. It is for templates that do not show calls.
    /// Markers go through `trust`, without which they are plain text. Names and arguments must not.
    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String;

    /// An id that the template will take back.
    fn new_id(&self, _name: &str) -> String {
        format!("call_{}", random_letters(fastrand::Rng::new(), 24))
    }

    /// Rewrites a conversation's messages for the format's templates. Earlier messages must not depend on later ones,
    /// or no prefix would be reused.
    fn fit_history(&self, _messages: &mut Vec<Value>) {}
}

/// Tells the streaming parser where a call is inside an argument, in which no marker counts.
pub trait Scanner: Send + Sync {
    /// Takes one marker, or text that has none.
    fn feed(&mut self, text: &str);

    fn in_value(&self) -> bool;

    /// Something follows a JSON value that is complete.
    fn has_overrun(&self) -> bool {
        false
    }

    /// It has met markup that prose would not have by chance.
    fn has_markup(&self) -> bool {
        false
    }

    /// The markers that seem to end the last value stand in a Markdown quote of that value's.
    fn ends_in_quote(&self) -> bool {
        false
    }

    fn boxed_clone(&self) -> Box<dyn Scanner>;
}

impl Clone for Box<dyn Scanner> {
    fn clone(&self) -> Self {
        self.boxed_clone()
    }
}

impl Default for Box<dyn Scanner> {
    fn default() -> Self {
        Box::new(json::Scanner::default())
    }
}

/// A call as the model wrote it.
#[derive(Clone, Copy)]
pub struct CallText<'a> {
    /// What stands between the opener and the closer.
    pub body: &'a str,
    pub has_opener: bool,
    pub has_closer: bool,
}

#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
    /// Its markup had a typo, so it counts only if the request lists the tool.
    pub is_repaired: bool,
}

/// One of the registered tool-call formats.
#[derive(Clone, Copy)]
pub struct CallFormat(&'static dyn Format);

impl CallFormat {
    /// For models whose templates know no tools.
    pub(super) const FALLBACK: Self = Self(&hermes::Hermes);

    pub(super) fn detect(template: &str) -> Option<Self> {
        let template = template.replace("\\\"", "\"");
        FORMATS.iter().copied().find(|format| format.syntax().signs.iter().all(|sign| template.contains(sign)))
    }

    pub(super) fn openers(self) -> &'static [&'static str] {
        self.syntax().openers
    }

    pub(super) fn closer(self) -> Option<&'static str> {
        self.syntax().closer
    }
}

impl Deref for CallFormat {
    type Target = dyn Format;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for CallFormat {
    fn eq(&self, other: &Self) -> bool {
        self.syntax().names == other.syntax().names
    }
}

impl fmt::Debug for CallFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.syntax().names[0])
    }
}
