//! A typo with one reading is repaired, and any other is text. tests/e2e/chat/test_tool_calls.py has more.

use super::*;

fn tagged(parameters: &str) -> String {
    format!("<tool_call>\n<function=note>\n{parameters}</function>\n</tool_call>")
}

pub fn with_note() -> Conversation {
    let properties = json!({"path": {"type": "string"}, "text": {"type": "string"}});
    Conversation { tools: vec![tool("note", json!({"properties": properties}))], ..question() }
}

#[test]
fn a_typo_in_json_is_repaired_for_a_listed_tool_only() {
    let cases = [
        (Hermes, "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo',}}</tool_call>"),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}}</tool_call>"#),
        (Hermes, "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"),
        (Plain, "{\n \"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>"),
        (Granite, "<|tool_call|>[{'name': 'weather', 'arguments': {'city': 'Oslo'}}]"),
        (OldMistral, r#"[{"name": "weather", "arguments": {"city": "Oslo"}}]"#),
        (Mistral, r#"weather[ARGS]{"city": "Oslo"}"#),
        (Llama, "{'name': 'weather', 'parameters': {'city': 'Oslo'}}"),
        (Harmony, "<|channel|>commentary to=functions.weather<|message|>{'city': 'Oslo'}"),
        (Harmony, r#"<|channel|>commentary to=functions.weather json{"city": "Oslo"}"#),
        (Harmony, r#"<|channel|>functions.weather<|message|>{"city": "Oslo"}"#),
    ];
    for (family, text) in cases {
        assert_eq!(recut(&family.model(), text), parsed("", "", &[oslo()]), "{text}");
        let unlisted = text.replace("weather", "other");
        assert_eq!(recut(&family.model(), &unlisted), parsed("", &unlisted, &[]));
    }
}

#[test]
fn json_with_two_readings_is_text() {
    let cases = [
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "city": "Rome"}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {"a": {"b": 1, "city": "Oslo"}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {}, "city": "Oslo"}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": {"city": "C:\new\dir"}}</tool_call>"#),
        (Hermes, r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#),
        (Harmony, r#"<|channel|>commentary to=functions.weather to=functions.weather_now<|message|>{}"#),
        (Harmony, r#"<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}{"city": "Rome"}"#),
    ];
    for (family, text) in cases {
        assert_eq!(recut(&family.model(), text), parsed("", text, &[]));
    }
}

#[test]
fn tags_with_two_readings_are_text() {
    let cases = [
        "<parameter=path>\na\n<parameter=other>\nb\n</parameter>\n",
        "<parameter=path>\na\n</paramter>\n<paramter=text>\nb\n</parameter>\n",
        "<parameter=path>\na\n<paramter=text>\nb\n</parameter>\n",
        "<parameter=path>a<parameter=text>\nb\n</parameter>\n",
        "<parameter=path>\n```\n<parameter=text>\n```\n</parameter>\n",
        "<parameter=text>\n<text>\nb\n</text>\n<parameter=path>\na\n</parameter>\n",
        "<parameter=text>\nb\n</value>\n",
        "<parameter=path>\na\n</parameter>\nb\n</parameter>\n",
        "<parameter=path>a</parameter>text>b</parameter>\n",
        "<parameter=path>\na\n</parameter>\n<text>\nb\n</parameter>\n",
        "<parameter=path>\na\n</parameter>\n<parameter name=\"other\">\nb\n</parameter>\n",
        "<parameter=path>\na\n<parameter name=\"text\">\nb\n</parameter>\n",
        "<parameter=path>\na\n</parameter>\nAnd now:\n<parameter=text>\nb\n</parameter>\n",
        "<parameter=path>\na\n<path>\n<parameter=text>\nb\n</parameter>\n",
        "<parameter=text>\nb\n</parameter>\n</parameter>\n",
    ];
    let unfinished = "<tool_call>\n<function=note>\n<parameter=path>\n/tmp".to_owned();
    for text in cases.map(tagged).into_iter().chain([unfinished]) {
        assert_eq!(reply(&Tags.model(), with_note(), &Tags.answer(&text)), parsed("Hm.", &text, &[]));
    }
}

#[test]
fn a_misspelt_tag_is_repaired_wherever_it_stands() {
    let model = Tags.model();
    let openers = [
        "<parameter=K>",
        "<parameter name=\"K\">",
        "<parameter K>",
        "<param='K'>",
        "<Parameter:K>",
        "parameter=K>",
        "<paramter=K>",
        "<praameter=K>",
    ];
    let closers = ["<parameter>", "<\\parameter>", "/parameter>", "</param>", "<parameter/>", "[/parameter]"];
    let spellings =
        openers.map(|opener| (opener, "</parameter>")).into_iter().chain(closers.map(|it| (openers[0], it)));
    for ((opener, closer), is_first) in spellings.flat_map(|tags| [(tags, true), (tags, false)]) {
        let argument = |key, value, is_odd| match is_odd {
            true => format!("{}\n{value}\n{closer}\n", opener.replace('K', key)),
            false => format!("<parameter={key}>\n{value}\n</parameter>\n"),
        };
        let text = tagged(&(argument("path", "a", is_first) + &argument("text", "b", !is_first)));
        let expected = parsed("Hm.", "", &[("note", json!({"path": "a", "text": "b"}))]);
        assert_eq!(reply(&model, with_note(), &Tags.answer(&text)), expected, "{text}");
    }
}

#[test]
fn a_misspelt_end_of_a_function_is_repaired() {
    for closer in ["<function>", "/function>", "</func>", "</function", "</function=note>"] {
        for parameter in ["<parameter=path>\na\n</parameter>\n", "<parameter=path>\na\n"] {
            let text = Tags.answer(&tagged(parameter).replace("</function>", closer));
            assert_eq!(
                reply(&Tags.model(), with_note(), &text).calls,
                [("note".into(), json!({"path": "a"}))],
                "{text}"
            );
        }
    }
}

#[test]
fn no_slip_of_one_letter_in_a_tag_changes_an_argument() {
    let model = Tags.model();
    let parser = prepare(&model, with_note()).parser;
    let mut wrong = Vec::new();
    for gap in ["\n", ""] {
        let argument = |key: &str, value: &str| format!("<parameter={key}>{gap}{value}{gap}</parameter>{gap}");
        let call = tagged(&(argument("path", "1") + &argument("text", "2")));
        let tags =
            ["<parameter=", "</parameter>", "</function>", ">"].into_iter().flat_map(|tag| call.match_indices(tag));
        for at in tags
            .flat_map(|(at, tag)| at..at + tag.len())
            .filter(|at| ("<tool_call>".len()..call.len() - 1).contains(at))
        {
            for letter in ["", " ", "x", "/", &call[at..=at].repeat(2)] {
                let text = [&call[..at], letter, &call[at + 1..]].concat();
                // These have whole tags, around a value that ends in `<` or begins with `>`.
                if ["<</parameter>", "path>>", "text>>"].iter().any(|whole| text.contains(whole)) {
                    continue;
                }
                let reply = parse(&mut parser.clone(), &encode(&model, &format!("</think>{text}<end>")));
                let meant = parsed("", "", &[("note", json!({"path": "1", "text": "2"}))]);
                wrong.extend(
                    (reply != meant && reply != parsed("", &text, &[])).then(|| format!("{text:?} {:?}", reply.calls)),
                );
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_file_that_has_such_tags_is_a_value() {
    for file in [
        "<parameter name=\"path\">\na\n</parameter>\n<parameter name=\"text\" value=\"b\"/>",
        "<parameter>\n  <name>path</name>\n</parameter>\n<parameter>\n</parameter>\nEnd.",
        "  </parameter>\n  <parameter name=\"other\">",
        "/// <param name=\"path\">The path",
        "print(\"</parameter>\")",
        "```\n</parameter>\n<parameter name=\"path\">\n```",
    ] {
        let call = Tags.answer(&tagged(&format!("<parameter=text>\n{file}\n</parameter>\n")));
        assert_eq!(reply(&Tags.model(), with_note(), &call), parsed("Hm.", "", &[("note", json!({"text": file}))]));
    }
}

#[test]
fn a_call_with_no_opener_escapes_the_grammar_and_so_is_not_repaired_for_a_strict_tool() {
    let mut conversation = with_note();
    conversation.tools[0].strict = true;
    let text = tagged("").replace("<tool_call>\n", "");
    assert_eq!(reply(&Tags.model(), conversation, &Tags.answer(&text)), parsed("Hm.", &text, &[]));
}

#[test]
fn whichever_tags_are_dropped_no_call_is_delivered_that_was_not_meant() {
    let model = Tags.model();
    let parser = prepare(&model, with_note()).parser;
    let values = prop::sample::select(vec![
        "a",
        "b\nc",
        "```",
        "`",
        "<p>d</p>",
        "",
        "<f><parameter n=1>e</parameter></function>.",
    ]);
    let calls = prop::collection::vec((values.clone(), values), 1..4);
    proptest!(seeded(), |(calls in calls, dropped in prop::collection::vec(0..15usize, 0..4))| {
        let (mut text, mut tags) = (String::new(), 0..);
        let mut tag = |tag: &'static str| if tags.next().is_some_and(|at| dropped.contains(&at)) { "" } else { tag };
        for (path, note) in &calls {
            text += tag("<tool_call>\n");
            text += &format!("<function=note>\n<parameter=path>\n{path}\n{}", tag("</parameter>\n"));
            text += &format!("<parameter=text>\n{note}\n{}", tag("</parameter>\n"));
            text.extend([tag("</function>\n"), tag("</tool_call>\n")]);
        }
        let reply = parse(&mut parser.clone(), &encode(&model, &format!("</think>{text}<end>")));
        let mut meant = calls.iter().map(|(path, note)| json!({"path": path, "text": note}));
        for (_, arguments) in &reply.calls {
            prop_assert!(meant.any(|meant| meant == *arguments), "{} from\n{}", arguments, text);
        }
        prop_assert_eq!(reply.calls.len() + reply.text.matches("<function=").count(), calls.len(), "{}", text);
        let is_plain = calls.iter().all(|(path, note)| !format!("{path} {note}").contains(['`', '=']));
        let typos = dropped.iter().filter(|&&at| at < 5 * calls.len()).count();
        prop_assert!(typos > usize::from(is_plain) || reply.text.is_empty(), "{}", text);
    });
}

#[test]
fn python_literals_are_read_where_the_schema_allows_no_string() {
    let cases = [
        (
            json!({"type": "array"}),
            r#"('a"', "b'", 'c\'\x41', None, [True,],)"#,
            json!(["a\"", "b'", "c'A", null, [true]]),
        ),
        (json!({"type": "object"}), "{'True': 'None'}", json!({"True": "None"})),
        (json!({"type": "array"}), "('a')", json!("('a')")),
        (json!({"type": ["string", "array"]}), "['a']", json!("['a']")),
        (json!({"type": "string", "anyOf": [{"minLength": 1}]}), "True", json!("True")),
        (json!({"allOf": [{"minimum": 1}, {"type": "string"}]}), "7", json!("7")),
        (json!({"$ref": "#/$defs/a%20b"}), "7", json!("7")),
        (json!({"$ref": "#name"}), "7", json!("7")),
    ];
    let model = Tags.model();
    for (schema, value, expected) in cases {
        let definitions = json!({"a b": {"type": "string", "$anchor": "name"}});
        let tools = vec![tool("note", json!({"additionalProperties": schema, "$defs": definitions}))];
        let call = Tags.answer(&tagged(&format!("<parameter=x>\n{value}\n</parameter>\n")));
        assert_eq!(reply(&model, Conversation { tools, ..question() }, &call).calls[0].1, json!({"x": expected}));
    }
}

#[test]
fn the_branch_that_a_call_fits_gives_its_types() {
    let branch = |kind, id| json!({"properties": {"kind": {"const": kind}, "id": {"type": id}}});
    let condition = json!({"if": {"properties": {"kind": {"const": "n"}}}, "then": branch("n", "integer"), "else": branch("s", "string")});
    for schema in [json!({"oneOf": [branch("n", "integer"), branch("s", "string")]}), condition] {
        for (kind, id) in [("n", json!(7)), ("s", json!("7"))] {
            let call = tagged(&format!("<parameter=id>\n7\n</parameter>\n<parameter=kind>\n{kind}\n</parameter>\n"));
            let conversation = Conversation { tools: vec![tool("note", schema.clone())], ..question() };
            assert_eq!(
                reply(&Tags.model(), conversation, &Tags.answer(&call)).calls[0].1,
                json!({"id": id, "kind": kind})
            );
        }
    }
}
