//! Constrained decoding: the grammar of a whole reply, for JSON output, forced calls and strict tools.

use std::time::{Duration, Instant};

use serde_json::json;
use spillway_grammar::{Error, Quotes};

use super::Model;
use super::conversation::Start;
use super::framing::{ASSISTANT, CONSTRAIN, Framing, MESSAGE};
use super::grammar::{Dialect, Rules, Strictness, arguments_schema, literal, recursion};
use super::{CallFormat, Conversation, Output, Tool, ToolChoice};
use crate::error::{ApiError, Result};

/// How long to look for the one tool that is at fault, before the list as a whole is refused.
const BLAME_TIME: Duration = Duration::from_secs(5);

/// A tool that may be called, with its place among the request's tools.
type Callable<'a> = (usize, &'a Tool, Strictness);

/// Empty if the reply is free. It is compiled here, so that a bad schema never reaches a worker.
pub fn grammar(conversation: &Conversation, model: &Model, start: Start) -> Result<String> {
    let Conversation { tools, tool_choice, output, names, .. } = conversation;
    let is_forced = tool_choice.is_forced();
    let has_tools = !tools.is_empty() && model.caps.parsed_calls().is_some();
    let param = match tool_choice {
        _ if is_forced => "tool_choice",
        _ if *output != Output::Text => names.output,
        ToolChoice::None if has_tools => "tool_choice",
        _ if has_tools && tools.iter().any(Tool::is_constrained) => "tools",
        _ => return Ok(String::new()),
    };
    if conversation.continue_final_message && (is_forced || *output != Output::Text) {
        return Err(ApiError::parameter(param, "cannot be applied to a message that is being continued"));
    }
    let is_chosen = |tool: &Tool| match tool_choice {
        ToolChoice::Named(name) => *name == tool.name,
        _ => conversation.call_format(model).is_some(),
    };
    let strictness = |tool: &Tool| match (tool.is_constrained(), is_forced) {
        (true, _) => Strictness::Strict,
        (false, true) => Strictness::Lenient,
        (false, false) => Strictness::AnyObject,
    };
    let chosen = tools.iter().enumerate().filter(|(_, tool)| is_chosen(tool));
    let mut callable: Vec<_> = chosen.map(|(index, tool)| (index, tool, strictness(tool))).collect();

    let refusal = |param: &str, error| {
        let (Error::Grammar(why) | Error::Stuck(why) | Error::Tokenizer(why)) = error else {
            return ApiError::Internal(error.to_string());
        };
        ApiError::parameter(param, format!("cannot be enforced: {why}"))
    };
    if let (Output::JsonSchema(schema), false) = (output, is_forced) {
        recursion::check(schema).map_err(|error| refusal(param, error))?;
    }
    for (index, tool, _) in callable.iter().filter(|tool| tool.2 != Strictness::AnyObject) {
        recursion::check(&arguments_schema(tool, Strictness::Strict))
            .map_err(|error| refusal(&format!("tools[{index}]"), error))?;
    }
    let grammars = model.grammars.as_ref().map_err(|error| refusal(param, error.clone()))?;
    let checked = |lark: String| grammars.compile(&lark, &model.stop_token_ids)?.mask().map(|_| lark);
    let reply = Reply { conversation, model, start, is_forced };
    let error = match reply.lark(&callable).and_then(checked) {
        Ok(lark) => return Ok(lark),
        Err(error) => error,
    };
    // Find the tool that is to blame. Unless it is strict, all but its required arguments can be done without.
    let (mut relaxed, began) = (false, Instant::now());
    let suspects = callable.iter_mut().filter(|tool| tool.2 != Strictness::AnyObject);
    for tool in suspects.take_while(|_| began.elapsed() < BLAME_TIME) {
        let alone = Reply { is_forced: true, ..reply };
        match alone.lark(&[*tool]).and_then(checked) {
            Err(error) if tool.2 == Strictness::Strict => return Err(refusal(&format!("tools[{}]", tool.0), error)),
            Err(_) => (tool.2, relaxed) = (Strictness::Outline, true),
            Ok(_) => {}
        }
    }
    let retried = if relaxed { reply.lark(&callable).and_then(checked) } else { Err(error) };
    retried.map_err(|error| refusal(param, error))
}

#[derive(Clone, Copy)]
struct Reply<'a> {
    conversation: &'a Conversation,
    model: &'a Model,
    start: Start,
    is_forced: bool,
}

impl Reply<'_> {
    fn lark(&self, callable: &[Callable]) -> Result<String, Error> {
        let mut rules = Rules::new(Dialect {
            markers: &self.model.markers,
            stop_token_ids: &self.model.stop_token_ids,
            grammars: self.model.grammars.as_ref().ok(),
            template: self.model.template.as_ref().map_or("", |template| template.source()),
        });
        let answer = match &self.conversation.output {
            _ if self.is_forced => None,
            Output::Text => None,
            Output::JsonObject => Some(rules.json(&json!({"type": "object"}), Strictness::Strict)?),
            Output::JsonSchema(schema) => Some(rules.json(schema, Strictness::Strict)?),
        };
        let is_named = matches!(self.conversation.tool_choice, ToolChoice::Named(_));
        let several = self.conversation.parallel_tool_calls != Some(false) && !is_named;
        let format = self.model.caps.parsed_calls().filter(|_| !self.conversation.tools.is_empty());
        let calls = match format.filter(|_| !callable.is_empty()) {
            Some(format) => Some(calls_after_opener(&mut rules, format, callable, several)?),
            None => None,
        };
        let start = if let Some(framing) = self.model.caps.framing() {
            self.messages(&rules, framing, answer, calls)
        } else {
            let body = self.body(&mut rules, format, answer, calls)?;
            let reasoning = self.reasoning(&mut rules)?;
            format!("{reasoning} ({body})")
        };
        Ok(rules.finish(&start))
    }

    /// `answer` is absent if the text is free.
    fn body(
        &self,
        rules: &mut Rules,
        format: Option<CallFormat>,
        answer: Option<String>,
        calls: Option<String>,
    ) -> Result<String, Error> {
        let Some(format) = format else { return Ok(answer.unwrap_or_default()) };
        let openers: Vec<_> = format.openers().iter().map(|marker| rules.marker(marker)).collect();
        let opener = format!("({})", openers.join(" | "));
        let is_bare = format.syntax().is_opener_optional;
        let calls = match (answer, calls) {
            (_, Some(calls)) if self.is_forced => {
                return Ok(format!("{opener}{} {calls}", if is_bare { "?" } else { "" }));
            }
            (Some(answer), Some(calls)) => return Ok(format!("{answer} | {opener} {calls}")),
            (Some(answer), None) => return Ok(answer),
            (None, calls) => calls,
        };
        // Free text stops short of whatever would be read as a call.
        let spelled: Vec<_> = format.openers().iter().filter(|marker| !self.model.markers.has_token(marker)).collect();
        let mut banned: Vec<_> = spelled.iter().map(|marker| format!("TEXT {} TEXT", literal(marker))).collect();
        banned.extend(format.syntax().bare_start.map(|start| format!("{start} TEXT")));
        let text =
            rules.terminal(&banned.iter().fold("TEXT".into(), |text, banned| format!("{text} & ~({banned})")))?;
        // The parser decides which closer ends the reasoning, and the first may have been quoted.
        let closer = self.model.caps.reasoning.filter(|_| matches!(self.start, Start::Fresh | Start::Reasoning));
        let closer = closer.and_then(|format| self.model.markers.id(format.closer()));
        let thoughts = closer.map(|id| format!("({text} <[{id}]>)*")).unwrap_or_default();
        let Some(calls) = calls else { return Ok(format!("{thoughts} {text}")) };
        let mut leads = Vec::new();
        for &marker in format.openers() {
            leads.push(if spelled.contains(&&marker) {
                rules.text_through(marker)?
            } else {
                format!("{text} {}", rules.marker(marker))
            });
        }
        let lead = rules.rule(&format!("{thoughts} ({})", leads.join(" | ")))?;
        // An opener or a call that is quoted must leave the model free to close its quote and go on.
        let closers: Vec<_> = Quotes::closers().chain(["`", "~"]).map(literal).collect();
        let closer = rules.terminal(&format!(r"/[\n ]/? ({})", closers.join(" | ")))?;
        let quoted = format!(r#"({lead} (/[`"'”’]/ | {calls} {closer}))*"#);
        let bare = if is_bare { format!("{calls} | ") } else { String::new() };
        Ok(format!("{bare}{quoted} ({thoughts} {text} | {lead} {calls})"))
    }

    fn reasoning(&self, rules: &mut Rules) -> Result<String, Error> {
        let (Some(format), Start::Fresh | Start::Reasoning) = (self.model.caps.reasoning, self.start) else {
            return Ok(String::new());
        };
        let is_constrained = self.is_forced || self.conversation.output != Output::Text;
        let rest = match rules.tokens_through(format.closer(), is_constrained) {
            Some(rest) => rest,
            None => rules.text_through(format.closer())?,
        };
        // Free text takes the blank lines by itself.
        let gap = if is_constrained { r"/\n{1,4}/?" } else { "" };
        let opener = rules.marker(format.opener());
        let skip = if format.may_skip() { format!(" | {}", rules.marker(format.closer())) } else { String::new() };
        Ok(if self.start == Start::Fresh { format!("({opener} {rest} {gap}{skip})?") } else { format!("{rest} {gap}") })
    }

    /// A reply of messages: reasoning, then a final message or a call, which a message to the user may announce.
    fn messages(&self, rules: &Rules, framing: Framing, answer: Option<String>, calls: Option<String>) -> String {
        let [constrain, message, end, next] =
            [CONSTRAIN, MESSAGE, framing.end(), ASSISTANT].map(|markup| rules.markup(markup));
        let [analysis, commentary, last] = framing.headers().map(|header| rules.markup(header));
        let thought = rules.tokens_through(framing.end(), true).unwrap_or_else(|| format!("TEXT {end}"));
        let reasoning = match self.start {
            Start::Fresh => format!("({analysis} {message} {thought} {next})?"),
            Start::Reasoning => format!("{thought} {next}"),
            Start::Reasoned => String::new(),
            Start::Answer => return answer.unwrap_or("TEXT".into()),
        };
        let preamble =
            if answer.is_none() { format!("({commentary} {message} TEXT {end} {next})?") } else { String::new() };
        let kind = if framing == Framing::Harmony { format!(r#"(" " {constrain} "json")?"#) } else { String::new() };
        let last = format!("{last} {kind} {message} {}", answer.unwrap_or("TEXT".into()));
        match calls {
            Some(calls) if self.is_forced => format!("{reasoning} {calls}"),
            Some(calls) => format!("{reasoning} {preamble} ({last} | {calls})"),
            None => format!("{reasoning} {last}"),
        }
    }
}

/// All of a reply's calls, but for the marker that opens the first. A message has no such marker.
fn calls_after_opener(
    rules: &mut Rules,
    format: CallFormat,
    tools: &[Callable],
    several: bool,
) -> Result<String, Error> {
    let calls: Result<Vec<_>, _> =
        tools.iter().map(|&(_, tool, strictness)| format.call_grammar(rules, tool, strictness)).collect();
    let call = rules.rule(&calls?.join(" | "))?;
    rules.rule(&format.calls_grammar(rules, &call, several))
}
