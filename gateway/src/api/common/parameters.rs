//! The parameters that every protocol takes under the same names.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::cache_scope::CacheSalt;
use super::fields::Fields;
use super::request::{Input, Request, SamplingParams};
use super::unsupported;
use crate::chat::{Conversation, Output, Tool, ToolChoice};
use crate::error::Result;

pub const MAX_TOP_LOGPROBS: i64 = 20;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASED_TOKENS: usize = 1024;
const MAX_BIAS: f64 = 100.0;

const EFFORTS: &[&str] = &["none", "minimal", "low", "medium", "high", "xhigh", "max", "off"];

/// Reads the common parameters and refuses the unsupported, so a protocol calls it once it has taken its own.
pub fn request(fields: &mut Fields, input: Input, echo: bool) -> Result<Request> {
    unsupported::refuse(fields)?;
    // With no token to generate, a request is good only for scoring its prompt.
    let least = if echo { 0 } else { 1 };
    let mut max_tokens = None;
    for name in ["max_completion_tokens", "max_output_tokens", "max_tokens"] {
        max_tokens = max_tokens.or(fields.count(name, least..=i64::MAX)?);
    }
    Ok(Request {
        model: model(fields)?,
        hosted_names: false,
        input,
        sampling: sampling(fields)?,
        max_tokens,
        stop: [stop_strings(fields, "stop")?, stop_strings(fields, "stop_sequences")?].concat(),
        ignore_eos: fields.flag("ignore_eos")?,
        choices: 1,
        logprobs: None,
        echo,
        stream: fields.flag("stream")?,
        cache_salt: CacheSalt::read(fields)?,
    })
}

pub fn model(fields: &mut Fields) -> Result<Option<String>> {
    Ok(fields.string("model")?.filter(|name| !name.is_empty()))
}

fn sampling(fields: &mut Fields) -> Result<SamplingParams> {
    let mut repetition = |name| fields.number(name, 0.01..=10.0);
    Ok(SamplingParams {
        repetition_penalty: repetition("repetition_penalty")?.or(repetition("repeat_penalty")?),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?,
        logit_bias: logit_bias(fields)?,
        temperature: fields.number("temperature", 0.0..=2.0)?,
        do_sample: fields.boolean("do_sample")?,
        top_k: fields.count("top_k", -1..=i64::MAX)?,
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        seed: fields
            .read("seed", "a 64-bit integer", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))?,
    })
}

fn logit_bias(fields: &mut Fields) -> Result<HashMap<u32, f32>> {
    let entry = |(id, bias): (&String, &Value)| {
        Some((id.parse().ok()?, bias.as_f64().filter(|bias| bias.abs() <= MAX_BIAS)? as f32))
    };
    let expected =
        format_args!("a map of up to {MAX_BIASED_TOKENS} token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}");
    let bias = fields.read("logit_bias", expected, |map| {
        map.as_object().filter(|map| map.len() <= MAX_BIASED_TOKENS)?.iter().map(entry).collect()
    });
    Ok(bias?.unwrap_or_default())
}

fn stop_strings(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let one = |stop: &Value| stop.as_str().filter(|s| (1..=MAX_STOP_BYTES).contains(&s.len())).map(String::from);
    let expected = format_args!("a string of 1 to {MAX_STOP_BYTES} bytes, or up to {MAX_STOP_STRINGS} of them");
    let stops = fields.read(name, expected, |stop| match stop {
        Value::Array(stops) if stops.len() <= MAX_STOP_STRINGS => stops.iter().map(one).collect(),
        single => Some(vec![one(single)?]),
    });
    Ok(stops?.unwrap_or_default())
}

/// A conversation with no messages yet, and with the settings of reasoning in any of the spellings that clients use.
pub fn conversation(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation =
        Conversation { variables: fields.object("chat_template_kwargs")?.rest(), ..Default::default() };
    let (mut reasoning, mut thinking) = (fields.object("reasoning")?, fields.object("thinking")?);
    reasoning.refuse(&[("exclude", &["false"]), ("mode", &[r#""standard""#])])?;
    if let Some(context) = reasoning.word("context", &["auto", "current_turn", "all_turns"])?.filter(|&c| c != "auto") {
        keep_reasoning(&mut conversation, context == "all_turns");
    }
    conversation.reasoning_effort = effort(fields, "reasoning_effort")?.or(effort(&mut reasoning, "effort")?);
    let switch = thinking.word("type", &["enabled", "disabled", "adaptive", "between_tools"])?;
    let switches = [
        switch.map(|kind| kind != "disabled"),
        reasoning.boolean("enabled")?,
        fields.boolean("enable_thinking")?,
        fields.boolean("think")?,
    ];
    conversation.thinking = switches.into_iter().flatten().next();
    let budget = |fields: &mut Fields, name, path| Ok(fields.count(name, 0..=i64::MAX)?.map(|tokens| (tokens, path)));
    let budgets: [Result<_>; 4] = [
        budget(fields, "thinking_budget", "thinking_budget"),
        budget(fields, "thinking_token_budget", "thinking_token_budget"),
        budget(&mut thinking, "budget_tokens", "thinking.budget_tokens"),
        budget(&mut reasoning, "max_tokens", "reasoning.max_tokens"),
    ];
    for budget in budgets.into_iter().rev() {
        if let Some((tokens, path)) = budget? {
            (conversation.thinking_budget, conversation.names.thinking_budget) = (Some(tokens), path);
        }
    }
    Ok(conversation)
}

pub fn effort(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    Ok(fields.word(name, EFFORTS)?.map(|effort| if effort == "off" { "none" } else { effort }.into()))
}

/// Says whether earlier turns' reasoning stays in the prompt, to a template that leaves that open.
pub fn keep_reasoning(conversation: &mut Conversation, keep: bool) {
    conversation.variables.entry("preserve_thinking").or_insert(keep.into());
}

/// `schema` is the name of the field that describes the arguments.
pub fn tool(fields: &mut Fields, schema: &str) -> Result<Tool> {
    Ok(Tool {
        name: fields.required_string("name")?,
        description: fields.string("description")?,
        parameters: fields.schema(schema)?,
        strict: fields.flag("strict")?,
        input_regex: None,
        found: false,
    })
}

/// Reads the format in the field `name`. Chat completions alone `nest` the schema in a further object.
pub fn output(fields: &mut Fields, name: &str, nest: bool) -> Result<Output> {
    if fields.peek(name).is_none() {
        return Ok(Output::Text);
    }
    let mut format = fields.object(name)?;
    match format.required_word("type", &["text", "json_object", "json_schema"])? {
        "text" => Ok(Output::Text),
        "json_object" => Ok(format.schema("schema")?.map_or(Output::JsonObject, Output::JsonSchema)),
        _ => {
            let mut holder = if nest { format.object("json_schema")? } else { format };
            holder.schema("schema")?.map(Output::JsonSchema).ok_or_else(|| holder.invalid("schema", "is missing"))
        }
    }
}

/// Reads `tool_choice` for either of OpenAI's chat protocols, and keeps only the tools that it allows. They differ in
/// whether an object `nests` the list of those, and in how they `name` a tool.
pub fn tool_choice(
    fields: &mut Fields,
    tools: &mut Vec<Tool>,
    nests: Option<&str>,
    name: impl Fn(&mut Fields) -> Result<String>,
) -> Result<ToolChoice> {
    let mode = |fields: &mut Fields, name| {
        Ok(match fields.word(name, &["auto", "none", "required"])? {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        })
    };
    if !fields.peek("tool_choice").is_some_and(Value::is_object) {
        return mode(fields, "tool_choice");
    }
    let mut choice = fields.object("tool_choice")?;
    if choice.peek("type").is_none_or(|kind| kind != "allowed_tools") {
        return Ok(ToolChoice::Named(name(&mut choice)?));
    }
    if let Some(nest) = nests {
        choice = choice.object(nest)?;
    }
    let allowed = choice.objects("tools")?.iter_mut().map(name).collect::<Result<HashSet<_>>>()?;
    tools.retain(|tool| allowed.contains(&tool.name));
    if tools.len() < allowed.len() {
        return Err(choice.invalid("tools", "must all be among `tools`"));
    }
    mode(&mut choice, "mode")
}

pub fn token_ids(ids: &Value) -> Option<Vec<u32>> {
    ids.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}
