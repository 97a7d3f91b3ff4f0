//! From OpenAI's request bodies to the internal request.

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::request::{Input, Request};

const MAX_TOP_LOGPROBS: i64 = 20;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;

/// Parameters of OpenAI and of other servers that would change the output, with the values at which they do not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("use_beam_search", &["false"]),
    ("frequency_penalty", &["0"]),
    ("presence_penalty", &["0"]),
    ("repetition_penalty", &["1"]),
    ("repeat_penalty", &["1"]),
    ("length_penalty", &["1"]),
    ("min_p", &["0"]),
    ("top_a", &["0"]),
    ("typical_p", &["1"]),
    ("mirostat", &["0"]),
    ("min_tokens", &["0"]),
    ("logit_bias", &["{}"]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("stop_token_ids", &["[]"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_logprobs", &[]),
    ("suffix", &[r#""""#]),
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("web_search_options", &[]),
    ("documents", &["[]"]),
    ("response_format", &[r#"{"type": "text"}"#]),
    ("structured_outputs", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("json_schema", &[]),
    ("grammar", &[r#""""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("reasoning_effort", &[]),
    ("reasoning", &[]),
    ("verbosity", &[r#""medium""#]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Completions,
}

/// How the client wants the reply written.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub api: Api,
    pub stream: bool,
    pub stream_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
}

pub fn parse(api: Api, body: &[u8]) -> Result<(Request, Shape)> {
    let fields = &mut Fields::parse(body)?;
    fields.refuse(UNSUPPORTED)?;
    let (input, logprobs) = match api {
        Api::Chat => (chat(fields)?, chat_logprobs(fields)?),
        Api::Completions => (prompt(fields)?, fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?),
    };
    let echo = fields.flag("echo")?;
    // With no token to draw, a request is good only for scoring its prompt.
    let least = if echo { 0 } else { 1 };
    let limits =
        [fields.count("max_completion_tokens", least..=i64::MAX)?, fields.count("max_tokens", least..=i64::MAX)?];
    let request = Request {
        model: fields.string("model")?.filter(|name| !name.is_empty()),
        input,
        temperature: fields.number("temperature", 0.0..=2.0)?,
        top_k: fields.count("top_k", -1..=i64::MAX)?,
        top_p: fields.number("top_p", 0.0..=1.0)?,
        seed: fields
            .read("seed", "a 64-bit integer", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))?,
        max_tokens: limits[0].or(limits[1]),
        stop: stop_strings(fields)?,
        ignore_eos: fields.flag("ignore_eos")?,
        logprobs,
        echo,
    };
    let shape = Shape {
        api,
        stream: fields.flag("stream")?,
        stream_usage: fields.object("stream_options")?.flag("include_usage")?,
        logprobs: logprobs.is_some(),
        token_ids: fields.flag("return_token_ids")?,
    };
    Ok((request, shape))
}

fn prompt(fields: &mut Fields) -> Result<Input> {
    fields.refuse(&[("add_special_tokens", &["true"]), ("top_logprobs", &["0"])])?;
    let prompt = match fields.take("prompt") {
        Some(Value::Array(mut batch)) if batch.first().is_some_and(|first| first.is_string() || first.is_array()) => {
            if batch.len() > 1 {
                return Err(fields.invalid("prompt", "must be a single prompt; send a request for each"));
            }
            batch.pop()
        }
        single => single,
    };
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    let input = match prompt {
        Some(Value::String(text)) => Some(Input::Text(text)),
        Some(Value::Array(ids)) => ids.iter().map(id).collect::<Option<_>>().map(Input::Tokens),
        _ => None,
    };
    input.ok_or_else(|| fields.invalid("prompt", "must be a string or an array of token ids"))
}

fn chat(fields: &mut Fields) -> Result<Input> {
    fields.refuse(&[("add_special_tokens", &["false"]), ("echo", &["false"])])?;
    let messages = match fields.take("messages") {
        Some(Value::Array(messages)) if !messages.is_empty() => messages.into_iter().enumerate(),
        _ => return Err(fields.invalid("messages", "must be an array of at least one message")),
    };
    let messages = messages.map(|(index, value)| message(fields.nested(&format!("messages[{index}]"), value)?));
    let messages = messages.collect::<Result<_>>()?;
    let mut variables = fields.object("chat_template_kwargs")?.rest();
    if let Some(wanted) = fields.boolean("add_generation_prompt")? {
        variables.insert("add_generation_prompt".into(), wanted.into());
    }
    Ok(Input::Chat { messages, variables })
}

fn message(mut fields: Fields) -> Result<Value> {
    fields.refuse(&[("tool_calls", &["[]"]), ("function_call", &[]), ("audio", &[]), ("images", &["[]"])])?;
    let role = match fields.string("role")?.as_deref() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        _ => {
            return Err(fields.invalid("role", "must be system, developer, user or assistant; tools are not supported"));
        }
    };
    let content = match fields.take("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let part = |(index, value)| text_part(fields.nested(&format!("content[{index}]"), value)?);
            parts.into_iter().enumerate().map(part).collect::<Result<_>>()?
        }
        None if role == "assistant" => String::new(),
        _ => return Err(fields.invalid("content", "must be a string or an array of text parts")),
    };
    let mut message = Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
    // Templates may read other fields, such as `name` and `reasoning_content`.
    message.extend(fields.rest().into_iter().filter(|(_, value)| !value.is_null()));
    Ok(message.into())
}

fn text_part(mut fields: Fields) -> Result<String> {
    if fields.string("type")?.as_deref() != Some("text") {
        return Err(fields.invalid("type", "must be text; images, audio and files are not supported"));
    }
    fields.string("text")?.ok_or_else(|| fields.invalid("text", "must be a string"))
}

fn chat_logprobs(fields: &mut Fields) -> Result<Option<u32>> {
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
        (true, top) => Ok(Some(top)),
        (false, 0) => Ok(None),
        (false, _) => Err(ApiError::parameter("top_logprobs", "needs `logprobs` to be true")),
    }
}

fn stop_strings(fields: &mut Fields) -> Result<Vec<String>> {
    let one = |stop: &Value| stop.as_str().filter(|s| (1..=MAX_STOP_BYTES).contains(&s.len())).map(String::from);
    let expected = format_args!("a string of 1 to {MAX_STOP_BYTES} bytes, or up to {MAX_STOP_STRINGS} of them");
    let stops = fields.read("stop", expected, |stop| match stop {
        Value::Array(stops) if stops.len() <= MAX_STOP_STRINGS => stops.iter().map(one).collect(),
        single => Some(vec![one(single)?]),
    });
    Ok(stops?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    fn parse_with(api: Api, extra: Value) -> Result<Request> {
        let mut body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}]});
        body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        parse(api, body.to_string().as_bytes()).map(|(request, _)| request)
    }

    #[test]
    fn a_refusal_names_the_parameter() {
        let image = json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url"}]}]);
        let cases = [
            (Api::Chat, json!({"n": 2}), "n"),
            (Api::Chat, json!({"tool_choice": "required"}), "tool_choice"),
            (Api::Chat, json!({"response_format": {"type": "json_object"}}), "response_format"),
            (Api::Chat, json!({"messages": image}), "messages[0].content[1].type"),
            (Api::Chat, json!({"messages": [{"role": "user"}]}), "messages[0].content"),
            (Api::Chat, json!({"messages": [7]}), "messages[0]"),
            (Api::Chat, json!({"top_logprobs": 2}), "top_logprobs"),
            (Api::Chat, json!({"echo": true}), "echo"),
            (Api::Chat, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
            (Api::Completions, json!({"prompt": [1, -1]}), "prompt"),
            (Api::Completions, json!({"prompt": [1u64 << 32]}), "prompt"),
            (Api::Completions, json!({"prompt": ["a", "b"]}), "prompt"),
            (Api::Completions, json!({"logprobs": 21}), "logprobs"),
            (Api::Completions, json!({"max_tokens": 0}), "max_tokens"),
            (Api::Completions, json!({"max_tokens": 1.5}), "max_tokens"),
            (Api::Completions, json!({"temperature": -0.1}), "temperature"),
            (Api::Completions, json!({"stop": ["a", ""]}), "stop"),
        ];
        for (api, extra, param) in cases {
            assert_eq!(parse_with(api, extra).unwrap_err().param(), Some(param));
        }
    }

    #[test]
    fn neutral_values_nulls_and_unknown_fields_pass() {
        for (name, neutral) in UNSUPPORTED {
            for value in neutral.iter().chain(&["null"]) {
                parse_with(Api::Chat, json!({*name: value.parse::<Value>().unwrap(), "user": "u"})).unwrap();
            }
        }
        parse_with(Api::Chat, json!({"presence_penalty": 0.0, "repetition_penalty": 1.0})).unwrap();
    }

    #[test]
    fn other_spellings_mean_the_same() {
        let extra =
            json!({"prompt": [[1, 2]], "seed": -1, "top_k": -1, "max_tokens": 5, "max_completion_tokens": 1e12});
        let request = parse_with(Api::Completions, extra).unwrap();
        assert_eq!(request.input, Input::Tokens(vec![1, 2]));
        assert_eq!((request.seed, request.top_k, request.max_tokens), (Some(u64::MAX), Some(0), Some(u32::MAX)));

        let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
        let input = |message| parse_with(Api::Chat, json!({"messages": [message]})).unwrap().input;
        assert_eq!(
            input(json!({"role": "developer", "content": parts, "tool_calls": null, "refusal": null})),
            input(json!({"role": "system", "content": "ab"}))
        );
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            (-2..25).prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            "|user|text|\\PC{0,4}".prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 24, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::vec(("role|content|type|text", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    #[test]
    fn any_value_is_either_in_range_or_blamed() {
        let names = "prompt|messages|model|temperature|top_k|top_p|seed|max_tokens|stop|logprobs|top_logprobs|echo|n|\
                     stream|stream_options|chat_template_kwargs";
        proptest!(seeded(), |(chat: bool, name in names, value in any_json())| {
            match parse_with(if chat { Api::Chat } else { Api::Completions }, json!({&name: value})) {
                Ok(request) => {
                    prop_assert!(request.temperature.is_none_or(|t| (0.0..=2.0).contains(&t)));
                    prop_assert!(request.top_p.is_none_or(|p| (0.0..=1.0).contains(&p)));
                    prop_assert!(request.logprobs.is_none_or(|top| top <= 20) && request.max_tokens != Some(0));
                    prop_assert!(request.stop.iter().all(|stop| !stop.is_empty()));
                }
                Err(error) => prop_assert!(error.param().is_some_and(|param| param.starts_with(&name)), "{error}"),
            }
        });
    }
}
