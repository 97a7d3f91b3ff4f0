//! From generated tokens to reasoning, text and tool calls.

use proptest::prelude::*;

use super::*;

mod quotes;
mod slips;
mod typos;

use crate::testing::seeded;

const HERMES_CALL: &str = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";

fn oslo() -> (&'static str, Value) {
    ("weather", json!({"city": "Oslo"}))
}

/// The model writes the text and stops.
fn reply(model: &Arc<Model>, conversation: Conversation, text: &str) -> Parsed {
    parse(&mut prepare(model, conversation).parser, &encode(model, &format!("{text}<end>")))
}

/// As [`reply`] with tools, having checked that other cuts into tokens give the same.
fn recut(model: &Arc<Model>, text: &str) -> Parsed {
    let (parser, tokens) = (prepare(model, with_tools()).parser, encode(model, &format!("{text}<end>")));
    let reply = parse(&mut parser.clone(), &tokens);
    for seed in 0..3 {
        assert_eq!(parse(&mut parser.clone(), &retokenize(&tokens, fastrand::Rng::with_seed(seed))), reply, "{text}");
    }
    reply
}

#[test]
fn each_format_splits_into_reasoning_text_and_calls() {
    for family in FAMILIES {
        let model = family.model();
        assert_eq!(reply(&model, with_tools(), family.call()), parsed(family.thought(), "", &[oslo()]), "{family:?}");
        for conversation in [question(), with_tools()] {
            let answer = "你好 <b> [1] 😀\n";
            assert_eq!(reply(&model, conversation, &family.answer(answer)), parsed(family.thought(), answer, &[]));
        }
    }
}

#[test]
fn variants_of_each_format_are_understood() {
    let now = || ("weather_now", json!({}));
    let object = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
    let cases = [
        (Hermes, format!("So.\n\n{HERMES_CALL}\n{HERMES_CALL}\n"), parsed("", "So.", &[oslo(), oslo()])),
        (Hermes, format!("So.\n{HERMES_CALL}\nDone."), parsed("", "So.\nDone.", &[oslo()])),
        (
            Hermes,
            format!("<tool_call>{object}<tool_call>{{\"name\": \"weather_now\"}}"),
            parsed("", "", &[oslo(), now()]),
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>"#.into(),
            parsed("", "", &[oslo()]),
        ),
        (
            Hermes,
            HERMES_CALL.replace("Oslo", "</tool_call>\\\"<tool_call>"),
            parsed("", "", &[("weather", json!({"city": "</tool_call>\"<tool_call>"}))]),
        ),
        (Hermes, format!("<think>Hm.\n{HERMES_CALL}"), parsed("Hm.", "", &[oslo()])),
        (Hermes, format!("<think>{HERMES_CALL}</think>No."), parsed(HERMES_CALL, "No.", &[])),
        (Hermes, "Use <think> and </think>.".into(), parsed("", "Use <think> and </think>.", &[])),
        (Tags, "</think><tool_call><function=weather_now></function></tool_call>".into(), parsed("", "", &[now()])),
        (
            Harmony,
            " to=functions.weather<|channel|>commentary json<|message|>{\"city\":\"Oslo\"}".into(),
            parsed("", "", &[oslo()]),
        ),
        (
            Harmony,
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Done.".into(),
            parsed("", "So.\n\nDone.", &[]),
        ),
        (Harmony, "No header.".into(), parsed("", "No header.", &[])),
        (Granite, format!("<tool_call>[{object}, {object}]"), parsed("", "", &[oslo(), oslo()])),
        (Granite, format!("<|tool_call|>[{object}] Done."), parsed("", " Done.", &[oslo()])),
        (OldMistral, format!("So.[TOOL_CALLS][{object}]"), parsed("", "So.", &[oslo()])),
        (
            Mistral,
            r#"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather_now[ARGS]{}"#.into(),
            parsed("", "", &[oslo(), now()]),
        ),
        (Llama, format!("<|python_tag|>{object}; {object}"), parsed("", "", &[oslo(), oslo()])),
    ];
    for (family, text, expected) in cases {
        assert_eq!(reply(&family.model(), with_tools(), &text), expected, "{text}");
    }
}

#[test]
fn malformed_markup_comes_back_as_it_was_written() {
    let cases = [
        (Hermes, "So.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {oops}}\n</tool_call>\nDone."),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": [1]}</tool_call></tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>"#),
        (Plain, "<tool_call><tool_ca"),
        (Harmony, "<|channel|>analysis to=python<|message|>print(1)"),
        (Granite, "<|tool_call|>[]"),
        (Granite, "[1] is a list."),
        (Mistral, "[TOOL_CALLS]weather[ARGS]{"),
        (Llama, r#" {"name": "Ada", "parameters": {}}"#),
    ];
    for (family, text) in cases {
        assert_eq!(reply(&family.model(), with_tools(), text), parsed("", text, &[]));
    }
}

#[test]
fn a_call_that_is_cut_anywhere_comes_back_as_text() {
    for family in FAMILIES {
        let model = family.model();
        let (parser, tokens) = (prepare(&model, with_tools()).parser, encode(&model, family.call()));
        let markup = encode(&model, &family.reasoned()).len();
        for length in markup..tokens.len() {
            let expected = parsed(family.thought(), &decode(&model, &tokens[markup..length]), &[]);
            assert_eq!(parse(&mut parser.clone(), &tokens[..length]), expected, "{family:?}");
        }
    }
}

#[test]
fn reasoning_is_counted_and_known_to_be_open() {
    // The markers, three letters, and line breaks or a channel's name.
    for (family, count) in [(Hermes, 7), (Tags, 5), (Harmony, 14), (Atem, 13), (Gemma, 14), (Mistral, 5), (Plain, 0)] {
        let model = family.model();
        let mut parser = prepare(&model, question()).parser;
        let mut cut = parser.clone();
        let text = family.answer("Yes.<end>");
        parse(&mut parser, &encode(&model, &text));
        assert_eq!((parser.reasoning_tokens(), parser.in_reasoning()), (count, false), "{family:?}");
        if let Some((before, _)) = text.split_once("Hm.") {
            let tokens = encode(&model, &format!("{before}你好"));
            assert_eq!(parse(&mut cut, &tokens[..tokens.len() - 1]), parsed("你\u{fffd}", "", &[]));
            assert_eq!((cut.reasoning_tokens(), cut.in_reasoning()), (tokens.len() - 1, true));
        }
    }
}

#[test]
fn tagged_arguments_take_their_types_from_the_schema() {
    let text = "\n  indented <tool_call>\n\n";
    let cases = [
        (json!({"type": "string"}), "007", json!("007")),
        (json!({"type": "string", "minLength": 1}), "\"true\"", json!("\"true\"")),
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "string"}), "a\n</parameter> b</tool_call>\n", json!("a\n</parameter> b</tool_call>\n")),
        (json!({"type": "string"}), text, json!(text)),
        (json!({"type": "integer"}), "12", json!(12)),
        (json!({"type": "integer"}), "many", json!("many")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "1.5", json!("1.5")),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/list"}), "[1, {\"a\": null}]", json!([1, {"a": null}])),
        (json!({"$ref": "#/properties/x"}), "loop", json!("loop")),
        (json!({}), "{\"a\": 1}", json!({"a": 1})),
    ];
    let model = Tags.model();
    for (schema, value, expected) in cases {
        let tools = vec![tool("f", json!({"properties": {"x": schema}, "$defs": {"list": {"type": "array"}}}))];
        let call = format!(
            "</think><tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(
            reply(&model, Conversation { tools, ..question() }, &call),
            parsed("", "", &[("f", json!({"x": expected}))])
        );
    }
}

#[test]
fn one_call_ends_a_reply_that_may_have_no_more() {
    let model = Hermes.model();
    let mut parser = prepare(&model, Conversation { parallel_tool_calls: Some(false), ..with_tools() }).parser;
    assert!(!parser.is_done());
    assert_eq!(parse(&mut parser, &encode(&model, &HERMES_CALL.repeat(2))), parsed("", "", &[oslo()]));
    assert!(parser.is_done());
}

#[test]
fn markup_is_text_where_it_is_not_parsed() {
    assert_eq!(reply(&Granite.model(), question(), Granite.call()), parsed("", Granite.call(), &[]));
    let with = |reasoning: &str, tool_calls: &str| {
        let parsers = Parsers { reasoning: reasoning.parse().unwrap(), tool_calls: tool_calls.parse().unwrap() };
        reply(&Hermes.model_with(&Hermes.template(), parsers), with_tools(), Hermes.call())
    };
    assert_eq!(with("off", "auto"), parsed("", "<think>\nHm.\n</think>", &[oslo()]));
    assert_eq!(with("qwen3", "off"), parsed("Hm.", HERMES_CALL, &[]));
    assert_eq!(with("auto", "mistral"), parsed("Hm.", HERMES_CALL, &[]));
    assert!("pythonic".parse::<Parsing<CallFormat>>().unwrap_err().contains("qwen3_coder"));
}

#[test]
fn granites_answer_loses_its_wrapper_when_thinking_is_on() {
    let template = Granite.template() + "{# <think></think> <response></response> #}";
    let model = Granite.model_with(&template, Parsers::default());
    let called = format!("<think>a</think><response>b</response>\n{}", Granite.call());
    let cases = [
        ("<think>a</think><response>b</response>", parsed("a", "b", &[])),
        ("<think>a</think> \n<response>\n1 < 2.</response>\n", parsed("a", "1 < 2.", &[])),
        ("<response><response>b</response>.</response>", parsed("", "<response>b</response>.", &[])),
        ("<think>a</think><response>b</resp", parsed("a", "b</resp", &[])),
        ("<think>a</think><resp", parsed("a", "<resp", &[])),
        ("<think>a</think>Use <response></response>", parsed("a", "Use <response></response>", &[])),
        (&called, parsed("a", "b", &[oslo()])),
    ];
    let parser = prepare(&model, Conversation { thinking: Some(true), ..with_tools() }).parser;
    for (text, expected) in cases {
        let tokens = encode(&model, text);
        for tokens in (0..8).map(|seed| retokenize(&tokens, fastrand::Rng::with_seed(seed))).chain([tokens.clone()]) {
            assert_eq!(parse(&mut parser.clone(), &tokens), expected, "{text}");
        }
    }
    let xml = "<response>b</response>";
    assert_eq!(reply(&model, question(), xml), parsed("", xml, &[]));
}

#[test]
fn mistral_gets_ids_of_nine_characters() {
    let model = OldMistral.model();
    let mut parser = prepare(&model, with_tools()).parser;
    assert!(encode(&model, OldMistral.call()).into_iter().all(|id| parser.push(id).is_empty()));
    assert!(
        matches!(&parser.finish()[0], Delta::Call { id, .. } if id.len() == 9 && id.chars().all(char::is_alphanumeric))
    );
}

/// Joins some runs of single bytes into longer tokens.
fn retokenize(tokens: &[u32], mut random: fastrand::Rng) -> Vec<u32> {
    let (mut joined, mut rest) = (Vec::new(), tokens);
    while let Some(&first) = rest.first() {
        let begins = |text: &str| rest.starts_with(&text.bytes().map(u32::from).collect::<Vec<_>>());
        let longer = STRADDLERS.into_iter().zip(STOP + 1..).find(|(text, _)| begins(text) && random.bool());
        joined.push(longer.map_or(first, |(_, id)| id));
        rest = &rest[longer.map_or(1, |(text, _)| text.len())..];
    }
    joined
}

#[test]
fn any_reply_parses_the_same_however_it_is_cut_into_tokens_and_loses_nothing() {
    let models = FAMILIES.map(|family| (family, family.model()));
    let parsers = models.each_ref().map(|(_, model)| prepare(model, with_tools()).parser);
    let fragments = prop::collection::vec((0..6, any::<usize>(), any::<usize>()), 0..8);
    proptest!(seeded(), |(which in 0..FAMILIES.len(), fragments in fragments, seed: u64)| {
        let (family, model) = &models[which];
        let whole = encode(model, family.call());
        let (mut tokens, mut tracers) = (Vec::new(), 0);
        for (kind, one, other) in fragments {
            let (one, other) = (one % (whole.len() + 1), other % (whole.len() + 1));
            tracers += usize::from(kind == 0);
            tokens.extend(match kind {
                0 => encode(model, "😀"),
                1 => vec![[10, 32, 0xe4, STOP][one % 4]],
                2 => whole.clone(),
                3 => whole[..one].to_vec(),
                4 => whole[one..].to_vec(),
                _ => whole[one.min(other)..one.max(other)].to_vec(),
            });
        }
        let reply = parse(&mut parsers[which].clone(), &tokens);
        let recut = retokenize(&tokens, fastrand::Rng::with_seed(seed));
        prop_assert_eq!(&parse(&mut parsers[which].clone(), &recut), &reply);
        // A message's header is markup, whatever it holds.
        if !family.is_framed() {
            prop_assert_eq!(format!("{reply:?}").matches('😀').count(), tracers, "{}", decode(model, &tokens));
        }
    });
}

#[test]
fn dsml_says_which_values_are_strings_unless_the_schema_rules_that_out() {
    let properties = json!({"any": {}, "text": {"type": "string"}, "count": {"type": "integer"}});
    let conversation = || Conversation { tools: vec![tool("f", json!({"properties": properties}))], ..question() };
    for (key, is_string, wanted) in [
        ("any", true, json!("12")),
        ("any", false, json!(12)),
        ("text", false, json!("12")),
        ("count", true, json!(12)),
    ] {
        let value = format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">12</｜DSML｜parameter>");
        let call = format!(
            "</think><｜DSML｜function_calls><｜DSML｜invoke name=\"f\">{value}</｜DSML｜invoke></｜DSML｜function_calls>"
        );
        assert_eq!(reply(&Dsml.model(), conversation(), &call), parsed("", "", &[("f", json!({key: wanted}))]));
    }
}
