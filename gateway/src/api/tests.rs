//! What each protocol makes of a request's body.

use proptest::prelude::*;
use serde_json::{Value, json};

use self::Api::*;
use super::{anthropic, openai, responses};
use crate::api::common::fields::Fields;
use crate::api::common::request::{Input, Request};
use crate::api::common::unsupported::UNSUPPORTED;
use crate::chat::{Conversation, Output, ToolChoice};
use crate::error::Result;
use crate::testing::seeded;

#[derive(Debug, Clone, Copy)]
enum Api {
    Chat,
    Completions,
    Messages,
    Responses,
}

const APIS: [Api; 4] = [Chat, Completions, Messages, Responses];

/// Parses a least request, with `extra` laid over it.
fn parse(api: Api, extra: Value) -> Result<Request> {
    let mut body = match api {
        Chat | Messages => json!({"messages": [{"role": "user", "content": "a"}]}),
        Completions => json!({"prompt": "a"}),
        Responses => json!({"input": "a"}),
    };
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let fields = &mut Fields::parse(body.to_string().as_bytes())?;
    Ok(match api {
        Chat => openai::parse::chat(fields)?.0,
        Completions => openai::parse::completion(fields)?.0,
        Messages => anthropic::parse::request(fields)?.0,
        Responses => responses::parse::request(fields)?.0,
    })
}

fn conversation(api: Api, extra: Value) -> Conversation {
    match parse(api, extra).unwrap().input {
        Input::Chat(conversation) => *conversation,
        other => panic!("{other:?}"),
    }
}

fn tool_names(conversation: &Conversation) -> Vec<&str> {
    conversation.tools.iter().map(|tool| &*tool.name).collect()
}

#[test]
fn a_refusal_names_the_parameter() {
    let allowed = json!({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]});
    let recursive = json!({"type": "grammar", "syntax": "lark", "definition": "start: \"a\" start?"});
    let cases = [
        (
            Responses,
            json!({"tools": [{"type": "custom", "name": "f", "format": recursive}]}),
            "tools[0].format.definition",
        ),
        (Chat, json!({"tools": [{"function": {"name": "f", "paramters": {}}}]}), "tools[0].function.paramters"),
        (Messages, json!({"tools": [{"name": "f", "inputSchema": {}}]}), "tools[0].inputSchema"),
        (Messages, json!({"thinking": {"type": "enabled", "budget_token": 9}}), "thinking.budget_token"),
        (Responses, json!({"text": {"fromat": {"type": "json_object"}}}), "text.fromat"),
        (Responses, json!({"reasoning": {"efort": "low"}}), "reasoning.efort"),
        (Chat, json!({"n": 65}), "n"),
        (Chat, json!({"n": 2, "best_of": 3}), "best_of"),
        (Chat, json!({"tool_choice": "always"}), "tool_choice"),
        (Chat, json!({"tools": [{"type": "custom"}]}), "tools[0].type"),
        (Chat, json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema.schema"),
        (Chat, json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (Chat, json!({"messages": [7]}), "messages[0]"),
        (Chat, json!({"top_logprobs": 2}), "top_logprobs"),
        (Chat, json!({"echo": true}), "echo"),
        (Chat, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (Chat, json!({"logit_bias": {"a": 1}}), "logit_bias"),
        (Chat, json!({"logit_bias": {"1": 101}}), "logit_bias"),
        (Chat, json!({"repetition_penalty": 0}), "repetition_penalty"),
        (Chat, json!({"reasoning_effort": "some"}), "reasoning_effort"),
        (Chat, json!({"system": "Be brief."}), "system"),
        (Chat, json!({"instructions": "Be brief."}), "instructions"),
        (Chat, json!({"text": {"format": {"type": "json_object"}}}), "text"),
        (Chat, json!({"format": "json"}), "format"),
        (Responses, json!({"system": "Be brief."}), "system"),
        (Completions, json!({"multi_modal_data": {"image": "a"}}), "multi_modal_data"),
        (Completions, json!({"prompt": [1, -1]}), "prompt"),
        (Completions, json!({"prompt": [1u64 << 32]}), "prompt"),
        (Completions, json!({"prompt": ["a", "b"]}), "prompt"),
        (Completions, json!({"logprobs": 21}), "logprobs"),
        (Completions, json!({"max_tokens": 0}), "max_tokens"),
        (Completions, json!({"max_tokens": 1.5}), "max_tokens"),
        (Completions, json!({"temperature": -0.1}), "temperature"),
        (Completions, json!({"stop": ["a", ""]}), "stop"),
        (Completions, json!({"response_format": {"type": "json_object"}}), "response_format"),
        (Completions, json!({"thinking_budget": 5}), "thinking_budget"),
        (Messages, json!({"n": 2}), "n"),
        (Messages, json!({"messages": [{"role": "assistant", "content": ""}]}), "messages"),
        (Messages, json!({"thinking": {"type": "enabled", "budget_tokens": -1}}), "thinking.budget_tokens"),
        (Messages, json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "tools[0].type"),
        (Messages, json!({"tools": [{"name": "f"}, {"type": "bash_20250124", "name": "bash"}]}), "tools[1].type"),
        (Messages, json!({"context_management": {"edits": [{"type": "compact"}]}}), "context_management.edits[0].type"),
        (Responses, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (Responses, json!({"truncation": "auto"}), "truncation"),
        (Responses, json!({"input": []}), "input"),
        (Responses, json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0].type"),
        (Responses, json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (Responses, json!({"tool_choice": {"type": "web_search"}}), "tool_choice.type"),
        (Responses, json!({"tool_choice": allowed}), "tool_choice.tools"),
        (Responses, json!({"response_format": {"type": "json_object"}}), "response_format"),
    ];
    for (api, extra, param) in cases {
        assert_eq!(parse(api, extra).unwrap_err().param(), Some(param), "{api:?}");
    }
}

#[test]
fn neutral_values_nulls_and_unknown_fields_pass() {
    for (name, neutral) in UNSUPPORTED {
        for value in neutral.iter().chain(&["null"]) {
            parse(Chat, json!({*name: value.parse::<Value>().unwrap(), "user": "u"})).unwrap();
        }
    }
    parse(Chat, json!({"length_penalty": 1.0})).unwrap();
}

#[test]
fn other_spellings_mean_the_same() {
    let extra = json!({"prompt": [[1, 2]], "seed": -1, "top_k": -1, "max_tokens": 5, "max_completion_tokens": 1e12});
    let Request { input, sampling, max_tokens, .. } = parse(Completions, extra).unwrap();
    assert_eq!(input, Input::Tokens(vec![1, 2]));
    assert_eq!((sampling.seed, sampling.top_k, max_tokens), (Some(u64::MAX), Some(0), Some(u32::MAX)));

    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(
        conversation(
            Chat,
            json!({"messages": [{"role": "user", "content": parts, "tool_calls": null, "refusal": null}]})
        ),
        conversation(Chat, json!({"messages": [{"role": "user", "content": "ab"}]}))
    );
    let budgets = [
        json!({"thinking_budget": 7}),
        json!({"thinking_token_budget": 7}),
        json!({"reasoning": {"max_tokens": 7}}),
        json!({"thinking": {"type": "enabled", "budget_tokens": 7}}),
    ];
    for (api, budget) in [Chat, Messages, Responses].into_iter().flat_map(|api| budgets.clone().map(|b| (api, b))) {
        assert_eq!(conversation(api, budget).thinking_budget, Some(7));
    }
    let format = json!({"type": "json_schema", "schema": {"type": "null"}});
    for (api, extra) in [
        (Chat, json!({"response_format": {"type": "json_schema", "json_schema": format}})),
        (Messages, json!({"output_config": {"format": format}})),
        (Messages, json!({"output_format": format})),
        (Responses, json!({"text": {"format": format}})),
    ] {
        assert_eq!(conversation(api, extra).output, Output::JsonSchema(json!({"type": "null"})));
    }
}

#[test]
fn odd_history_is_read_for_what_it_holds() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let chat = |name: &str, calls: Value| conversation(Chat, json!({"messages": [{"role": "assistant", name: calls}]}));
    for (name, calls) in
        [("toolCalls", json!([call])), ("tool_calls", json!([null, call])), ("tool_calls", call.clone())]
    {
        assert_eq!(chat(name, calls).messages[0]["tool_calls"], json!([call]));
    }

    let blocks = json!([{"type": "tool_use", "id": "1", "name": "f"}, {"type": "tool_result", "tool_use_id": "1", "content": "9"}]);
    let messages = conversation(Messages, json!({"messages": [{"role": "assistant", "content": blocks}]})).messages;
    assert_eq!((&messages[1]["role"], &messages[1]["content"]), (&json!("tool"), &json!("9")));

    let found = json!([{"type": "function", "name": "bad name"}, {"type": "mcp"}, {"type": "function", "name": "f"}]);
    let searched = conversation(Responses, json!({"input": [{"type": "tool_search_output", "tools": found}]}));
    assert_eq!(tool_names(&searched), ["f"]);
    assert!(searched.notices.sentence().unwrap().contains("a search had found"));
}

#[test]
fn messages_reveal_and_withdraw_anthropic_tools() {
    let tools = json!([{"name": "a"}, {"name": "b", "defer_loading": true}, {"name": "c", "defer_loading": true}]);
    assert_eq!(tool_names(&conversation(Messages, json!({"tools": tools}))), ["a"]);
    let found =
        json!({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "c"}]});
    let changes = json!([
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "d"}}},
        {"type": "text", "text": "For now"},
    ]);
    let messages = json!([
        {"role": "system", "content": changes, "clear_at": "next_user_message", "output_config": {"effort": "low"}},
        {"role": "user", "content": [found]},
    ]);
    let later =
        conversation(Messages, json!({"tools": tools, "messages": messages, "output_config": {"effort": "max"}}));
    assert_eq!((tool_names(&later), later.reasoning_effort.as_deref()), (vec!["c", "d"], Some("low")));
    assert_eq!(later.messages.iter().map(|message| &message["role"]).collect::<Vec<_>>(), ["tool"]);

    let searched = json!([{"type": "tool_search_tool_regex_20251119", "name": "search"}, tools[1]]);
    assert_eq!(tool_names(&conversation(Messages, json!({"tools": searched}))), ["b"]);
}

#[test]
fn a_choice_narrows_the_tools() {
    let [f, g] = ["f", "g"].map(|name| json!({"type": "function", "name": name, "function": {"name": name}}));
    let only = json!({"mode": "required", "tools": [g]});
    for (api, choice) in [
        (Chat, json!({"type": "allowed_tools", "allowed_tools": only})),
        (Responses, json!({"type": "allowed_tools", "mode": "required", "tools": [g]})),
    ] {
        let conversation = conversation(api, json!({"tools": [f, g], "tool_choice": choice}));
        assert_eq!((tool_names(&conversation), &conversation.tool_choice), (vec!["g"], &ToolChoice::Required));
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let words = "|user|assistant|system|tool|text|function|custom|namespace|message|reasoning|thinking|tool_use|\
                 tool_result|function_call|function_call_output|json_schema|allowed_tools|\\PC{0,4}";
    let leaf = prop_oneof![
        1 => Just(Value::Null),
        1 => any::<bool>().prop_map(Value::from),
        2 => (-2..25).prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => any::<f64>().prop_map(Value::from),
        6 => words.prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 3, |inner| {
        let keys = "role|content|type|type|text|name|tools|function|format|schema|edits|keep";
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((keys, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

#[test]
fn any_value_is_either_in_range_or_blamed() {
    let names = "prompt|messages|input|system|model|temperature|top_k|top_p|min_p|seed|max_tokens|stop|logprobs|\
                 top_logprobs|echo|n|stream|stream_options|chat_template_kwargs|tools|tool_choice|response_format|text|\
                 thinking|reasoning|logit_bias|presence_penalty|output_config|context_management|include";
    proptest!(seeded(), |(name in names, value in any_json())| {
        for api in APIS {
            match parse(api, json!({&name: value})) {
                Ok(Request { sampling, logprobs, max_tokens, stop, choices, .. }) => {
                    prop_assert!(sampling.temperature.is_none_or(|t| (0.0..=2.0).contains(&t)));
                    prop_assert!([sampling.top_p, sampling.min_p].iter().flatten().all(|p| (0.0..=1.0).contains(p)));
                    prop_assert!(sampling.presence_penalty.is_none_or(|penalty| penalty.abs() <= 2.0));
                    prop_assert!(logprobs.is_none_or(|top| top <= 20) && max_tokens != Some(0) && choices > 0);
                    prop_assert!(stop.iter().all(|stop| !stop.is_empty()));
                }
                Err(error) => prop_assert!(error.param().is_some_and(|param| param.starts_with(&name)), "{error}"),
            }
        }
    });
}
