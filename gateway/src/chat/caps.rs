//! A chat template's capabilities, detected once from its source and from rendering small conversations.

use serde_json::{Map, Value, json};

use super::effort::Efforts;
use super::framing::Framing;
use super::markers::{self, MarkerTokens};
use super::template::ChatTemplate;
use super::{CallFormat, Parsers, Parsing, ReasoningFormat};

/// The default suits a template about which nothing could be detected: it gets each conversation as it is.
#[derive(Default)]
pub struct TemplateCaps {
    /// The formats that the model writes, whether or not they are parsed.
    pub reasoning: Option<ReasoningFormat>,
    pub calls: Option<CallFormat>,
    pub parsers: Parsers,
    /// With thinking on, the template asks for the answer between tags.
    pub wraps_answer: bool,
    pub efforts: Efforts,
    pub lacks: Lacks,
    /// The tokens that end the assistant's turn.
    turn_ends: Vec<u32>,
}

/// What a template refuses, drops or moves.
#[derive(Default)]
pub struct Lacks {
    pub system: bool,
    pub late_system: bool,
    /// Two messages of one role in a row.
    pub repeated_roles: bool,
    pub tools: bool,
    pub tools_without_description: bool,
    /// Arguments that a schema describes under a union or a reference at its top.
    pub root_unions: bool,
    pub calls: bool,
    pub several_calls: bool,
    /// Arguments as an object, where it wants JSON text.
    pub object_arguments: bool,
    pub results: bool,
    /// A user's message straight after a tool's result.
    pub user_after_result: bool,
}

impl TemplateCaps {
    pub fn detect(template: &ChatTemplate, markers: &MarkerTokens, parsers: Parsers) -> Self {
        let probe = Probe(template);
        let source = template.source();
        let works = probe.shows(&[said("user", 1)], &[], &[1]);
        let mut lacks = if works { probe.lacks() } else { Lacks::default() };
        // DeepSeek's templates list no tools, yet have calls and results in tokens of their own.
        let native = CallFormat::detect(source)
            .filter(|&format| format != CallFormat::FALLBACK && markers.id(format.openers()[0]).is_some());
        lacks.results |= lacks.tools && native.is_none();
        let reasoning = match parsers.reasoning {
            Parsing::Named(format) => Some(format),
            _ => reasoning_format(source),
        };
        let calls = match parsers.tool_calls {
            Parsing::Named(format) => Some(format),
            // A template that knows no tools gets them described in the system prompt.
            _ if lacks.tools => native.or(Some(CallFormat::FALLBACK)),
            _ => CallFormat::detect(source),
        };
        let mut caps = Self {
            reasoning,
            calls,
            parsers,
            wraps_answer: source.contains(&[markers::ANSWER_OPENER, markers::ANSWER_CLOSER].concat()),
            efforts: if works { Efforts::detect(template, &[said("user", 1)]) } else { Efforts::default() },
            lacks,
            turn_ends: Vec::new(),
        };
        caps.turn_ends = if let Some(framing) = caps.framing() {
            framing.turn_ends().iter().filter_map(|end| markers.id(end)).collect()
        } else {
            let after_call =
                calls.iter().flat_map(|format| format.syntax().stop_markers).filter_map(|end| markers.id(end));
            works.then(|| probe.turn_end(markers)).flatten().into_iter().chain(after_call).collect()
        };
        caps
    }

    /// The tokens that end a reply, given those that the model's settings name.
    pub fn stop_ids(&self, mut ids: Vec<u32>, markers: &MarkerTokens) -> Vec<u32> {
        // This ends the reasoning too, when the answer is still to come.
        let pause = self.framing().and_then(|framing| markers.id(framing.end()));
        ids.retain(|&id| Some(id) != pause && !self.turn_ends.contains(&id));
        ids.extend(&self.turn_ends);
        ids.sort_unstable();
        ids
    }

    pub fn framing(&self) -> Option<Framing> {
        self.reasoning.and_then(ReasoningFormat::framing).or(self.calls.and_then(|format| format.syntax().framing))
    }

    pub fn is_harmony(&self) -> bool {
        self.framing() == Some(Framing::Harmony)
    }

    pub fn parses_reasoning(&self) -> bool {
        self.parsers.reasoning != Parsing::Off
    }

    pub fn parsed_calls(&self) -> Option<CallFormat> {
        self.calls.filter(|_| self.parsers.tool_calls != Parsing::Off)
    }
}

fn reasoning_format(source: &str) -> Option<ReasoningFormat> {
    use ReasoningFormat::*;
    let signs = [
        (Harmony, "<|channel|>analysis"),
        (Atem, Atem.opener()),
        (Gemma, "<|channel>thought"),
        (MiniMax, MiniMax.opener()),
        (Mistral, "[THINK]"),
        (Think, "<think>"),
        (Think, "</think>"),
    ];
    signs.into_iter().find(|(_, sign)| source.contains(sign)).map(|(format, _)| format)
}

/// Words that no template has of its own. Each is nine letters and digits, as Mistral's call ids must be.
fn word(number: u8) -> String {
    format!("zqprobe0{number}")
}

fn said(role: &str, number: u8) -> Value {
    json!({"role": role, "content": word(number)})
}

struct Probe<'a>(&'a ChatTemplate);

impl Probe<'_> {
    /// Whether the conversation renders, with these words in this order.
    fn shows(&self, messages: &[Value], tools: &[Value], words: &[u8]) -> bool {
        let variables = Map::from_iter((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
        let Ok(text) = self.0.render(messages, &variables) else { return false };
        words.iter().try_fold(text.as_str(), |rest, &number| Some(rest.split_once(&word(number))?.1)).is_some()
    }

    fn lacks(&self) -> Lacks {
        let (user, answer) = (said("user", 1), said("assistant", 2));
        let schema = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}});
        let bare = json!({"type": "function", "function": {"name": word(3), "parameters": schema}});
        let mut tool = bare.clone();
        tool["function"]["description"] = "A tool".into();
        let mut union = tool.clone();
        union["function"]["parameters"] = json!({"type": "object", "anyOf": [{"properties": {word(8): {}}}]});
        let tools = [tool];

        let exchange = |numbers: &[u8], as_text: bool| {
            let call = |&number: &u8| {
                let arguments = json!({"key": word(number)});
                let arguments = if as_text { arguments.to_string().into() } else { arguments };
                json!({"id": word(0), "type": "function", "function": {"name": word(3), "arguments": arguments}})
            };
            let calls =
                json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(numbers.iter().map(call))});
            let result = json!({"role": "tool", "tool_call_id": word(0), "name": word(3), "content": word(6)});
            [vec![user.clone(), calls], vec![result; numbers.len()]].concat()
        };
        let as_text =
            !self.shows(&exchange(&[4], false), &tools, &[4]) && self.shows(&exchange(&[4], true), &tools, &[4]);
        let calls = self.shows(&exchange(&[4], as_text), &tools, &[4]);
        let alone = std::slice::from_ref(&user);
        Lacks {
            system: !self.shows(&[said("system", 2), user.clone()], &[], &[2]),
            late_system: !self.shows(&[user.clone(), answer, said("system", 3), said("user", 4)], &[], &[2, 3, 4]),
            repeated_roles: !self.shows(&[user.clone(), said("user", 2)], &[], &[1, 2]),
            tools: !self.shows(alone, &tools, &[3]),
            tools_without_description: !self.shows(alone, &[bare], &[]),
            root_unions: self.shows(alone, &tools, &[3]) && !self.shows(alone, &[union], &[8]),
            calls: !calls,
            several_calls: calls && !self.shows(&exchange(&[4, 5], as_text), &tools, &[4, 5]),
            object_arguments: as_text,
            user_after_result: !self.shows(&[exchange(&[4], as_text), vec![said("user", 7)]].concat(), &tools, &[7]),
            results: !self.shows(&exchange(&[4], as_text), &tools, &[6]),
        }
    }

    /// The token that follows an answer, at the end of a conversation or else before the next turn.
    fn turn_end(&self, markers: &MarkerTokens) -> Option<u32> {
        let messages = [said("user", 1), said("assistant", 2), said("user", 3)];
        let variables = Map::from_iter([("add_generation_prompt".into(), false.into())]);
        [2, 3].into_iter().find_map(|length| {
            let text = self.0.render(&messages[..length], &variables).ok()?;
            markers.at_start(text.split_once(&word(2))?.1.trim_start())
        })
    }
}
