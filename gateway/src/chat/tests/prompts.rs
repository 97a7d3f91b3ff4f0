//! From a conversation to its prompt.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn text(model: &Arc<Model>, conversation: Conversation) -> String {
    decode(model, &prepare(model, conversation).tokens)
}

fn of(messages: &[Value]) -> Conversation {
    Conversation { messages: messages.into(), ..Conversation::default() }
}

fn calling(arguments: Value) -> Value {
    let call = json!({"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

#[test]
fn the_templates_end_of_turn_stops_a_reply() {
    let names = |family: Family| {
        let model = family.model();
        decode(&model, &model.stop_token_ids)
    };
    assert_eq!([Plain, Llama, Harmony].map(names), ["<end>", "<end><|eom_id|>", "<end><|call|><|return|>"]);
    let model = Harmony.model();
    let pause = model.markers.id("<|end|>").unwrap();
    assert!(!model.caps.stop_ids(vec![pause], &model.markers).contains(&pause));
}

#[test]
fn no_text_of_a_client_becomes_a_special_token() {
    let model = Granite.model();
    let specials = |tokens: &[u32]| tokens.iter().filter(|&&id| model.vocabulary.is_special(id)).count();
    proptest!(seeded(), |(words in "(<end>|<\\|tool_call\\|>|<|end>|[é\u{fdd0}-\u{fdd2}]){0,6}")| {
        let tools = vec![tool("f", json!({"properties": {&words: {"description": words}}}))];
        let tokens = prepare(&model, Conversation { tools, ..of(&[said("user", &words)]) }).tokens;
        prop_assert_eq!(specials(&tokens), 2);
        let finish = format!("<end>user: {words}<end>assistant: ");
        prop_assert!(decode(&model, &tokens).ends_with(&finish));
    });
}

#[test]
fn a_template_without_tools_is_told_of_them_in_words() {
    let messages = vec![
        said("developer", "Be brief."),
        said("user", "Hi"),
        calling(json!("{\"city\":\"Oslo\"}")),
        said("tool", "Rain"),
    ];
    let prompt = text(&Plain.model(), Conversation { messages, ..with_tools() });
    assert!(prompt.starts_with("system: Be brief.\n\nYou can use these tools") && prompt.contains("\"weather_now\""));
    let exchange =
        format!("assistant: {}<end>user: <tool_response>\nRain\n</tool_response><end>assistant: ", Plain.call());
    assert!(prompt.ends_with(&exchange), "{prompt}");
}

#[test]
fn forbidden_tools_are_shown_only_once_they_have_been_used() {
    let model = Hermes.model();
    let forbid = |conversation| Conversation { tool_choice: ToolChoice::None, ..conversation };
    assert_eq!(text(&model, forbid(with_tools())), text(&model, question()));
    let used =
        Conversation { messages: vec![said("user", "Hi"), calling(json!({})), said("tool", "Rain")], ..with_tools() };
    assert_eq!(text(&model, forbid(used.clone())), text(&model, used));
}

#[test]
fn roles_are_joined_for_a_template_that_wants_them_to_alternate() {
    let check = "{% for m in messages if m.role != loop_roles[0] and m.role != loop_roles[1] %}{{ raise_exception('role') }}{% endfor %}\
                 {% for m in messages %}{% if m.role != loop_roles[loop.index0 % 2] %}{{ raise_exception('order') }}{% endif %}{% endfor %}";
    let template = ["{% set loop_roles = ['user', 'assistant'] %}", check, &Plain.template()].concat();
    let roles = ["system", "developer", "user", "user", "system", "assistant", "system", "user"];
    let messages: Vec<_> = roles.iter().zip(1..).map(|(role, number)| said(role, &number.to_string())).collect();
    let prompt = text(&Plain.model_with(&template, Parsers::default()), of(&messages));
    assert_eq!(prompt, "user: 1\n\n2\n\n3\n\n4\n\n5<end>assistant: 6<end>user: 7\n\n8<end>assistant: ");
}

#[test]
fn reuse_points_follow_the_preamble_the_last_question_and_the_last_message() {
    let model = Tags.model();
    let messages = [
        said("system", "S"),
        said("user", "<end>"),
        said("assistant", "A"),
        said("user", "Q"),
        calling(json!({})),
        said("tool", "R"),
    ];
    let ends = |length: usize| {
        let prompt = prepare(&model, of(&messages[..length]));
        let last_words = |&point: &u32| decode(&model, &prompt.tokens[point as usize - 2..point as usize]);
        prompt.reuse_points.iter().map(last_words).collect::<Vec<_>>()
    };
    assert_eq!(ends(4), ["S<end>", "Q<end>"]);
    assert_eq!(ends(6), ["S<end>", "Q<end>", "R<end>"]);
}

#[test]
fn reasoning_is_closed_in_the_prompt_if_the_template_has_no_switch() {
    let off = || Conversation { reasoning_effort: Some("none".into()), ..question() };
    let model = Tags.model();
    assert!(text(&model, off()).ends_with("<think>\n\n</think>\n\n"));
    assert_eq!(parse(&mut prepare(&model, off()).parser, &encode(&model, "Yes.")), parsed("", "Yes.", &[]));
    assert!(text(&Harmony.model(), off()).ends_with("analysis<|message|><|end|><|start|>assistant"));
    assert_eq!(text(&Plain.model(), off()), text(&Plain.model(), question()));
}

#[test]
fn a_final_message_is_continued_where_it_stops() {
    let model = Tags.model();
    for (begun, expected) in [("It is ", parsed("", " so", &[])), ("<think>It is", parsed(" so", "", &[]))] {
        let conversation =
            Conversation { continue_final_message: true, ..of(&[said("user", "Hi"), said("assistant", begun)]) };
        let mut prompt = prepare(&model, conversation);
        assert_eq!(decode(&model, &prompt.tokens), format!("user: Hi<end>assistant: {begun}"));
        assert_eq!(parse(&mut prompt.parser, &encode(&model, " so")), expected);
    }
}

#[test]
fn mistakes_are_refused_by_name() {
    let model = Hermes.model();
    let named = |names: [&str; 2]| Conversation { tools: names.map(|name| tool(name, json!({}))).into(), ..question() };
    let cases = [
        (named(["a", "a"]), "tools[1]"),
        (named(["a b", "c"]), "tools[0]"),
        (Conversation { tools: vec![tool("a", json!({"type": "array"}))], ..question() }, "tools[0]"),
        (Conversation { tool_choice: ToolChoice::Required, ..question() }, "tool_choice"),
        (Conversation { tool_choice: ToolChoice::Named("other".into()), ..with_tools() }, "tool_choice"),
        (Conversation { reasoning_effort: Some("huge".into()), ..question() }, "reasoning_effort"),
        (Conversation { continue_final_message: true, ..question() }, "messages"),
        (of(&[json!({"role": "assistant", "tool_calls": [7]})]), "messages"),
        (of(&[json!(7)]), "messages"),
    ];
    for (conversation, param) in cases {
        assert_eq!(refusal(&model, conversation).0, param);
    }
    let unknown = Plain.model_with("{{ tools }}{{ messages }}", Parsers::default());
    assert!(refusal(&unknown, with_tools()).1.contains("--tool-call-parser"));
}

#[test]
fn a_prompt_gets_the_librarys_ids_whether_or_not_its_messages_are_remembered() {
    let model = Hermes.model();
    let mut messages = Vec::new();
    for (role, content) in [("user", "Hi "), ("assistant", " é\n"), ("user", "Hi "), ("user", "")] {
        messages.push(said(role, content));
        let text = model.chat_template().unwrap().render(&messages, &Default::default()).unwrap();
        let expected = model.vocabulary.tokenizer().encode(text, false).unwrap();
        assert_eq!(
            prepare(&model, Conversation { messages: messages.clone(), ..question() }).tokens,
            expected.get_ids()
        );
    }
}

#[test]
fn a_closer_that_an_earlier_answer_quotes_drops_none_of_it() {
    let template = Hermes.template().replace("m.content", "m.content.split('</think>')[-1]");
    let model = Hermes.model_with(&template, Parsers::default());
    let shown = |answer: &str| text(&model, of(&[said("user", "Hi"), said("assistant", answer), said("user", "So")]));
    for answer in [
        "Use `</think>`.",
        "Use “</think>”.",
        "So:\n```\n</think>\n```",
        "So:\n> </think>\n",
        "The </think> tag ends it.",
        "Use **</think>** there.",
        "As in <think>\nx\n</think>\ny",
    ] {
        let expected = format!("user: Hi<end>assistant: {answer}<end>user: So<end>assistant: ");
        for reasoning in ["", "Hm.</think>", "<think>Is it `</think>`?\n</think>"] {
            assert_eq!(shown(&[reasoning, answer].concat()), expected);
        }
    }
}

#[test]
fn a_special_token_that_is_a_plain_word_is_the_templates_alone() {
    let mut tokenizer = byte_level_tokenizer();
    for (word, id) in ["ENDTURN", "user", "content"].into_iter().zip(STOP + 1..) {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id.into(), word.into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let template = "{% for m in messages if m.role == 'user' %}{{ m.role }}:{{ m.content }}ENDTURN{% endfor %}";
    let metadata = ModelMetadata {
        tokenizer_json: tokenizer.to_string().into_bytes(),
        chat_template: Some(template.into()),
        vocab_size: STOP + 4,
        ..ModelMetadata::default()
    };
    let model = Arc::new(Model::new(metadata, String::new(), Parsers::default()).unwrap());
    proptest!(seeded(), |(words in "(END|TURN|ENDTURN|user|content|[ \u{fdd0}-\u{fdd4}]){0,6}")| {
        let tokens = prepare(&model, of(&[said("user", &words)])).tokens;
        prop_assert_eq!(decode(&model, &tokens), format!("user:{words}ENDTURN"));
        prop_assert_eq!(Vec::from_iter(tokens.into_iter().filter(|&id| id >= STOP)), [STOP + 2, STOP + 1]);
    });
}
