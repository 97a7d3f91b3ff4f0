//! What each grammar allows.

use spillway_grammar::Constraint;

use super::*;

fn constraint(model: &Model, prompt: &Prompt) -> Constraint {
    model.grammars.as_ref().unwrap().compile(&prompt.grammar, &model.stop_token_ids).unwrap()
}

fn is_set(mask: &[u32], id: u32) -> bool {
    mask[id as usize / 32] >> (id % 32) & 1 == 1
}

/// Whether a worker could generate these tokens and then stop.
fn allows_tokens(model: &Model, prompt: &Prompt, tokens: &[u32]) -> bool {
    let mut constraint = constraint(model, prompt);
    tokens.iter().chain(&[STOP]).all(|&id| is_set(&constraint.mask().unwrap(), id) && constraint.accept(id).is_ok())
}

fn allows(model: &Model, prompt: &Prompt, text: &str) -> bool {
    allows_tokens(model, prompt, &encode(model, text))
}

fn strict(mut conversation: Conversation) -> Conversation {
    conversation.tools.iter_mut().for_each(|tool| tool.strict = true);
    conversation
}

fn choosing(tool_choice: ToolChoice) -> Conversation {
    Conversation { tool_choice, ..with_tools() }
}

#[test]
fn each_setting_allows_what_it_should_and_no_more() {
    let json =
        || Output::JsonSchema(json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}));
    for family in FAMILIES {
        let model = family.model();
        assert_eq!(prepare(&model, with_tools()).grammar, "");
        let call = family.call();
        let replies = [call.into(), call.replace("city", "town"), family.answer("Yes."), family.answer("{\"a\": 1}")];
        let is_bare = family == Llama;
        let cases = [
            (choosing(ToolChoice::Required), [true, false, false, false]),
            (choosing(ToolChoice::Named("weather".into())), [true, false, false, false]),
            (choosing(ToolChoice::Named("weather_now".into())), [false; 4]),
            (choosing(ToolChoice::None), [false, false, true, !is_bare]),
            (strict(with_tools()), [true, false, true, !is_bare]),
            (Conversation { output: json(), ..question() }, [false, false, false, true]),
            (Conversation { output: Output::JsonObject, ..question() }, [is_bare, is_bare, false, true]),
            (Conversation { output: json(), ..with_tools() }, [!is_bare, !is_bare, false, true]),
        ];
        for (conversation, expected) in cases {
            let prompt = prepare(&model, conversation);
            assert_eq!(
                replies.each_ref().map(|reply| allows(&model, &prompt, reply)),
                expected,
                "{family:?}\n{}",
                prompt.grammar
            );
        }
    }
}

#[test]
fn granite_may_spell_its_marker_and_is_then_held_to_the_schema_all_the_same() {
    let model = Granite.model();
    let prompt = prepare(&model, strict(with_tools()));
    let call = Granite.call().replace("<|tool_call|>", "So.<tool_call>");
    assert!(allows(&model, &prompt, &call) && allows(&model, &prompt, "[1] is a list."));
    let wrong = call.replace("city", "town");
    assert!(!allows(&model, &prompt, &wrong) && !allows(&model, &prompt, &wrong.replace("So.<tool_call>", "")));
}

#[test]
fn a_second_call_needs_parallel_calls() {
    let (model, twice) = (Plain.model(), [Plain.call(); 2].join("\n"));
    for several in [true, false] {
        let conversation = Conversation { parallel_tool_calls: Some(several), ..choosing(ToolChoice::Required) };
        assert_eq!(allows(&model, &prepare(&model, conversation), &twice), several);
    }
}

#[test]
fn whatever_a_strict_grammar_allows_parses_as_calls_that_fit() {
    let properties = json!({
        "unit": {"enum": ["c", "1", null]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"$ref": "#/$defs/days"},
        "note": {"type": "boolean"},
    });
    let days = json!({"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2});
    let schema = json!({"properties": properties, "required": ["unit", "code", "days"], "additionalProperties": false, "$defs": {"days": days}});
    let mut random = fastrand::Rng::with_seed(1);
    for family in FAMILIES {
        let model = family.model();
        let tools = vec![tool("f", schema.clone())];
        let prompt =
            prepare(&model, strict(Conversation { tools, thinking: Some(false), ..choosing(ToolChoice::Required) }));
        for _ in 0..8 {
            let (mut constraint, mut tokens) = (constraint(&model, &prompt), Vec::new());
            while !tokens.last().is_some_and(|id| model.stop_token_ids.contains(id)) {
                let mask = constraint.mask().unwrap();
                tokens.push(
                    random.choice((0..model.vocab_size).filter(|&id| is_set(&mask, id)).collect::<Vec<_>>()).unwrap(),
                );
                constraint.accept(tokens[tokens.len() - 1]).unwrap();
            }
            let reply = parse(&mut prompt.parser.clone(), &tokens);
            assert!(reply.text.is_empty() && !reply.calls.is_empty(), "{family:?}: {reply:?}");
            for (name, arguments) in reply.calls {
                assert!(name == "f" && properties["unit"]["enum"].as_array().unwrap().contains(&arguments["unit"]));
                assert!(arguments["code"].as_str().is_some_and(|code| code.len() == 2), "{arguments}");
                assert!(arguments["days"].as_array().is_some_and(|days| days.iter().all(Value::is_u64)), "{arguments}");
                assert!(arguments.get("note").is_none_or(Value::is_boolean), "{arguments}");
            }
        }
    }
}

fn desk(union: &str) -> Value {
    let open = json!({"properties": {"mode": {"const": "open"}, "ticket": {"$ref": "#/$defs/id"}}, "required": ["mode", "ticket"]});
    let list = json!({"properties": {"mode": {"const": "list"}, "limit": {"type": "integer"}}, "required": ["mode"]});
    json!({union: [{"$ref": "#/$defs/open"}, list], "$defs": {"open": open, "id": {"type": "string"}}})
}

/// A reply that reasons if it can, and then calls `f`.
fn calling(family: Family, arguments: &Value) -> String {
    let call = family.call().replace("weather", "f");
    if !family.has_bare_values() {
        return call.replace(r#"{"city": "Oslo"}"#, &arguments.to_string());
    }
    let format = CallFormat::detect(&family.template()).unwrap();
    let header = if family == Atem { " to=f<|message|>" } else { "" };
    family.reasoned() + header + &format.write(&[&json!({"name": "f", "arguments": arguments})], &str::to_owned)
}

#[test]
fn a_forced_or_strict_call_follows_the_whole_schema() {
    let open = json!({"mode": "open", "ticket": "4711"});
    let unions = [(open.clone(), true), (json!({"mode": "list", "limit": 3}), true), (json!({"mode": "open"}), false)];
    let patterned = json!({"required": ["n"], "patternProperties": {"^env_": {"type": "string"}}, "additionalProperties": {"type": "integer"}});
    let cases = [
        (desk("anyOf"), unions.to_vec()),
        (desk("oneOf"), unions.to_vec()),
        (desk("anyOf"), vec![(json!({}), false), (json!({"mode": "list", "limit": "few"}), false)]),
        (
            json!({"allOf": [desk("anyOf")["$defs"]["open"]], "$defs": desk("anyOf")["$defs"]}),
            vec![(open, true), (json!({}), false)],
        ),
        (patterned, vec![(json!({"n": 1, "env_port": "80", "m": 2}), true), (json!({"n": 1, "m": "two"}), false)]),
    ];
    for family in FAMILIES {
        let model = family.model();
        for (schema, calls) in &cases {
            let forced = Conversation { tools: vec![tool("f", schema.clone())], ..choosing(ToolChoice::Required) };
            for conversation in [forced.clone(), strict(forced)] {
                let prompt = prepare(&model, conversation);
                for (arguments, fits) in calls {
                    let call = calling(family, arguments);
                    assert_eq!(allows(&model, &prompt, &call), *fits, "{call}\n{}", prompt.grammar);
                    let reply = parse(&mut prompt.parser.clone(), &encode(&model, &call));
                    assert!(!fits || reply.calls == [("f".into(), arguments.clone())], "{call}: {reply:?}");
                }
            }
        }
    }
}

#[test]
fn a_forced_call_keeps_its_required_arguments_when_their_values_cannot_be_enforced() {
    let schema = json!({"properties": {"x": {"type": "array", "items": {"pattern": "(?=a)"}}}, "required": ["x"]});
    for family in [Hermes, Tags, Glm45, Glm47, MiniMax, MiniMaxM3, Dsml, Atem] {
        let model = family.model();
        let prompt =
            prepare(&model, Conversation { tools: vec![tool("f", schema.clone())], ..choosing(ToolChoice::Required) });
        assert!(allows(&model, &prompt, &calling(family, &json!({"x": ["a"], "y": 1}))));
        assert!(!allows(&model, &prompt, &calling(family, &json!({"y": 1}))));
    }
}

#[test]
fn tags_refuse_by_name_what_they_cannot_enforce() {
    let cases = [
        (json!({"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}), "overlap"),
        (json!({"anyOf": [{"dependentRequired": {"a": ["b"]}}]}), "dependentRequired"),
        (json!({"properties": {"a": {"$ref": "#/nowhere"}}}), "$ref"),
        (json!({"properties": {"a": {"type": "string", "not": {"const": "x"}}}}), "not"),
    ];
    for (schema, word) in cases {
        let (param, message) =
            refusal(&Tags.model(), strict(Conversation { tools: vec![tool("f", schema)], ..question() }));
        assert!(param == "tools[0]" && message.contains(word), "{message}");
    }
}

#[test]
fn no_keyword_is_dropped_in_silence() {
    let model = Plain.model();
    let answering = |schema: Value| Conversation { output: Output::JsonSchema(schema), ..question() };
    let [draft_4, draft_7] = [4, 7].map(|number| format!("http://json-schema.org/draft-0{number}/schema#"));
    let pair = json!([{"type": "integer"}]);
    let cases = [
        (json!({"$schema": draft_4, "const": 1}), "1", "2"),
        (json!({"$schema": draft_7, "prefixItems": pair}), "[1]", "[true]"),
        (json!({"$schema": draft_7, "items": pair, "additionalItems": false}), "[1]", "[1, 2]"),
        (json!({"prefixItems": pair, "additionalItems": true}), "[1]", "[true]"),
        (
            json!({"properties": {"$schema": {"type": "integer", "nullable": true}}}),
            r#"{"$schema": null}"#,
            r#"{"$schema": ""}"#,
        ),
        (json!({"type": "array", "uniqueItems": false}), "[1, 1]", "1"),
    ];
    for (schema, fits, misfit) in cases {
        let prompt = prepare(&model, answering(schema));
        assert!(allows(&model, &prompt, fits) && !allows(&model, &prompt, misfit), "{}", prompt.grammar);
    }
    let refused = [
        (json!({"$schema": draft_7, "dependentRequired": {"a": ["b"]}}), "dependentRequired"),
        (json!({"enum": [9_007_199_254_740_993_u64]}), "2^53"),
    ];
    for (schema, word) in refused {
        assert!(refusal(&model, answering(schema)).1.contains(word));
    }
}

#[test]
fn the_most_optional_properties_fit_the_limits_of_a_step() {
    let properties: Value = (0..499).map(|number| (format!("p{number}"), json!({"type": "integer"}))).collect();
    for family in [Hermes, Tags, Glm45, Glm47, MiniMax, MiniMaxM3, Dsml, Gemma, Atem] {
        let model = family.model();
        let tools = vec![tool("f", json!({"properties": properties}))];
        let prompt = prepare(&model, strict(Conversation { tools, ..choosing(ToolChoice::Required) }));
        assert!(allows(&model, &prompt, &calling(family, &json!({"p0": 1, "p1": 2, "p498": 3}))));
    }
}

#[test]
fn grammars_let_markup_be_quoted_as_the_parser_reads_it() {
    for family in [Hermes, Tags, Gemma, Harmony, Atem, Mistral] {
        let model = family.model();
        let thought = format!("It ends at `{}`, I think.", model.caps.reasoning.unwrap().closer());
        let json = Conversation { output: Output::JsonObject, ..question() };
        for (conversation, answer) in
            [(json, "{}"), (strict(with_tools()), "Yes."), (choosing(ToolChoice::None), "Yes.")]
        {
            let (prompt, text) = (prepare(&model, conversation), family.answer(answer).replace("Hm.", &thought));
            assert!(allows(&model, &prompt, &text), "{text}\n{}", prompt.grammar);
            assert_eq!(parse(&mut prompt.parser.clone(), &encode(&model, &text)), parsed(&thought, answer, &[]));
        }
    }
    for family in [Hermes, Tags, MiniMax, MiniMaxM3, Dsml, Kimi, DeepSeekV3, Gemma, Granite, Mistral, Plain] {
        let model = family.model();
        let prompt = prepare(&model, strict(with_tools()));
        let (call, opener) = (family.call().replace(&family.answer(""), ""), model.caps.calls.unwrap().openers()[0]);
        let text = format!("Write `{opener}`, so:\n```\n{call}\n```\nNow.");
        let reply = family.answer(&format!("{text}\n{call}"));
        assert!(allows(&model, &prompt, &reply), "{reply}\n{}", prompt.grammar);
        let expected = parsed(family.thought(), &text, &[("weather", json!({"city": "Oslo"}))]);
        assert_eq!(parse(&mut prompt.parser.clone(), &encode(&model, &reply)), expected);
    }
}

#[test]
fn whitespace_is_bounded_whatever_the_schema_asks() {
    let model = Plain.model();
    let schema = json!({"type": "object", "x-guidance": {"whitespace_pattern": "\\s+"}});
    let prompt = prepare(&model, Conversation { output: Output::JsonSchema(schema), ..question() });
    assert!(allows(&model, &prompt, "{\n  \"a\": [1, 2]\n}"));
    for gap in [" ".repeat(50), "\n".repeat(3), "\n ".repeat(3)] {
        for text in [format!("{gap}{{}}"), format!("{{{gap}}}"), format!("{{}}{gap}")] {
            assert!(!allows(&model, &prompt, &text), "{text:?}");
        }
    }
}

#[test]
fn a_budget_closes_reasoning_in_a_way_that_the_grammar_and_the_parser_take() {
    for family in [Hermes, Tags, Gemma, Harmony, Atem, Mistral] {
        let model = family.model();
        let conversation = Conversation { output: Output::JsonObject, thinking_budget: Some(50), ..question() };
        let prompt = prepare(&model, conversation.clone());
        let budget = prompt.thinking.clone().unwrap();
        assert!(budget.tokens == 50 && budget.closing.contains(&budget.closer[0]));
        assert_eq!(budget.opener.is_empty(), family == Tags);
        // The budget runs out in the middle of a character.
        let tokens = [budget.opener, vec![0xe4], budget.closing.clone(), encode(&model, "{}")].concat();
        assert!(allows_tokens(&model, &prompt, &tokens), "{family:?}");
        assert_eq!(parse(&mut prompt.parser.clone(), &tokens), parsed("\u{fffd}", "{}", &[]));
        let room = 40 + budget.closing.len() as u32;
        assert_eq!(conversation.prepare(&model, CONTEXT, Some(room)).unwrap().thinking.unwrap().tokens, 30);
    }
    assert_eq!(prepare(&Plain.model(), Conversation { thinking_budget: Some(5), ..question() }).thinking, None);
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_name() {
    let unique = json!({"type": "object", "properties": {"x": {"type": "array", "uniqueItems": true}}});
    let model = Hermes.model();
    let schemas = [
        (unique.clone(), "uniqueItems"),
        (json!({"type": "sandwich"}), "sandwich"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look-ahead"),
        (json!({"required": Value::from_iter((0..501).map(|number| number.to_string()))}), "500 properties"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"description": "x".repeat(600_000)}), "larger"),
        (json!(7), "must be an object"),
    ];
    for (schema, word) in schemas {
        let (param, message) = refusal(&model, Conversation { output: Output::JsonSchema(schema), ..question() });
        assert!(param == "response_format" && message.contains(word), "{message}");
    }
    for broken in [unique, json!({"properties": {"x": {"$ref": "#/nowhere"}}})] {
        let mut forced = choosing(ToolChoice::Required);
        forced.tools.push(tool("broken", broken));
        assert!(allows(&model, &prepare(&model, forced.clone()), Hermes.call()));
        assert_eq!(refusal(&model, strict(forced)).0, "tools[2]");
    }
}

#[test]
fn recursion_needs_a_way_out() {
    let root = json!({"$ref": "#"});
    let holding = |a: Value| json!({"type": "object", "properties": {"a": a}, "required": ["a"]});
    let (a, defs) = (json!({"$ref": "#/$defs/a"}), json!({"a": {"$ref": "#/$defs/a"}}));
    let endless = [
        root.clone(),
        holding(root.clone()),
        holding(json!({"anyOf": [root, {"allOf": [root]}]})),
        holding(json!({"type": "array", "items": root, "minItems": 1})),
        json!({"type": "object", "properties": {"a": a}, "$defs": defs, "required": ["a"]}),
        json!({"type": "object", "properties": {"a": a}, "$defs": defs}),
    ];
    let finite = [
        (json!({"type": "object", "properties": {"a": root}, "$defs": defs}), r#"{"a": {"a": {}}}"#),
        (holding(json!({"anyOf": [root, {"type": "null"}]})), r#"{"a": {"a": null}}"#),
        (holding(json!({"type": "array", "items": root})), r#"{"a": [{"a": []}]}"#),
        (json!({"type": ["object", "null"], "properties": {"a": root}, "required": ["a"]}), r#"{"a": null}"#),
    ];
    for family in [Hermes, Tags, Glm45, Glm47, MiniMax, MiniMaxM3, Dsml, Gemma, Atem] {
        let model = family.model();
        let answering = |schema: &Value| Conversation { output: Output::JsonSchema(schema.clone()), ..question() };
        let offering = |schema: &Value| Conversation { tools: vec![tool("f", schema.clone())], ..question() };
        for schema in &endless {
            let forced = Conversation { tool_choice: ToolChoice::Required, ..offering(schema) };
            for (conversation, name) in
                [(answering(schema), "response_format"), (strict(offering(schema)), "tools[0]"), (forced, "tools[0]")]
            {
                let (param, message) = refusal(&model, conversation);
                assert!(param == name && message.contains("no finite value fits `$ref` \"#"), "{message}");
            }
        }
        for (schema, value) in &finite {
            assert!(allows(&model, &prepare(&model, answering(schema)), &family.answer(value)), "{schema}");
        }
        prepare(&model, strict(offering(&finite[1].0)));
    }
}

/// It has the constructs of the grammar that Codex gives for `apply_patch`.
const PATCH: &str = r#"start: "*** Begin Patch" LF file+ "*** End Patch" LF?

file: "*** Add File: " path LF added+ | "*** Update File: " path LF (hunk | line)+
path: /(.+)/
added: "+" /(.*)/ LF -> line
hunk: ("@@" | "@@ " /(.+)/) LF
line: ("+" | "-" | " ") /(.*)/ LF

%import common.LF
"#;

#[test]
fn a_custom_tools_input_is_held_to_its_grammar_and_arrives_as_it_was_written() {
    let patch = "*** Begin Patch\n*** Update File: a/é.py\n@@ def f():\n-\t\"\\n\"\n+\n+<b>x</b>\n*** End Patch\n";
    let parameters = json!({"properties": {"input": {"type": "string"}}, "required": ["input"]});
    let mut conversation = with_tools();
    conversation.tools.push(Tool { input_regex: Some(regular::from_lark(PATCH).unwrap()), ..tool("f", parameters) });
    for family in FAMILIES {
        let model = family.model();
        let prompt = prepare(&model, conversation.clone());
        let calling = |input: &str| calling(family, &json!({"input": input}));
        for reply in [calling(patch), calling(patch.trim_end()), family.call().into(), family.answer("Yes.")] {
            assert!(allows(&model, &prompt, &reply), "{family:?}: {reply}");
        }
        for wrong in [patch.replace("\n+<b>", "\n<b>"), patch.replace("End", "Stop"), "--- a\n+++ b".into()] {
            assert!(!allows(&model, &prompt, &calling(&wrong)), "{family:?}: {wrong}");
        }
        let reply = parse(&mut prompt.parser.clone(), &[encode(&model, &calling(patch)), vec![STOP]].concat());
        assert_eq!(reply.calls, [("f".into(), json!({"input": patch}))], "{family:?}");
    }
}

#[test]
fn a_forced_call_follows_its_conditions() {
    let properties = json!({"mode": {"$ref": "#/$defs/mode"}, "all": {"type": "boolean"}, "ticket": {"type": "string"}, "limit": {"type": "integer"}});
    let schema = json!({
        "properties": properties,
        "required": ["mode"],
        "$defs": {"mode": {"enum": ["open", "list"]}},
        "if": {"properties": {"mode": {"const": "open"}}},
        "then": {"required": ["ticket"]},
        "allOf": [{"if": {"properties": {"all": {"const": false}}, "required": ["all"]}, "then": {"required": ["limit"]}}],
    });
    let cases = [
        (json!({"mode": "open", "ticket": "7"}), true),
        (json!({"mode": "open"}), false),
        (json!({"mode": "list"}), true),
        (json!({"mode": "list", "all": true}), true),
        (json!({"mode": "list", "all": false}), false),
        (json!({"mode": "list", "all": false, "limit": 1}), true),
    ];
    for family in FAMILIES {
        let (model, tools) = (family.model(), vec![tool("f", schema.clone())]);
        let prompt = prepare(&model, Conversation { tools, ..choosing(ToolChoice::Required) });
        for (arguments, fits) in &cases {
            assert_eq!(allows(&model, &prompt, &calling(family, arguments)), *fits, "{family:?}: {arguments}");
        }
    }
}

#[test]
fn a_forced_call_follows_conditions_on_values_that_are_not_listed() {
    let on = |test: Value| json!({"if": {"properties": {"a": test}}, "then": {"required": ["b"]}});
    let both = json!({"required": ["a", "b"]});
    let either = json!({"anyOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"a": {"minimum": 5}}}]});
    // The type of `a`, the condition, and values of `a` that can and cannot do without `b`.
    let cases = [
        ("string", on(json!({"const": "a.é"})), json!(["", "a.", "a.és", "axé"]), json!(["a.é"])),
        ("string", on(json!({"type": "string", "enum": ["x", "xy"]})), json!(["y", "xz"]), json!(["x", "xy"])),
        ("integer", on(json!({"const": 3})), json!([2, 30]), json!([3])),
        ("integer", json!({"if": either, "then": both}), json!([0, 4]), json!([1, 5])),
        ("integer", json!({"dependentRequired": {"a": ["b"]}}), json!([]), json!([1])),
        ("integer", json!({"dependencies": {"a": both}}), json!([]), json!([1])),
    ];
    for family in [Hermes, Tags, Glm45, Glm47, MiniMax, MiniMaxM3, Dsml, Gemma, Atem] {
        let model = family.model();
        let fits = |kind: &str, condition: &Value, arguments: Value| {
            let schema = json!({"properties": {"a": {"type": kind}, "b": {"type": "integer"}}, "allOf": [condition]});
            let prompt =
                prepare(&model, Conversation { tools: vec![tool("f", schema)], ..choosing(ToolChoice::Required) });
            allows(&model, &prompt, &calling(family, &arguments))
        };
        for (kind, condition, free, bound) in &cases {
            for (values, is_free) in [(free, true), (bound, false)] {
                for a in values.as_array().unwrap() {
                    assert_eq!(fits(kind, condition, json!({"a": a})), is_free, "{family:?}: {a} in {condition}");
                    assert!(fits(kind, condition, json!({"a": a, "b": 1})), "{family:?}: {a} in {condition}");
                }
            }
        }
        let not_both = |arguments| fits("integer", &json!({"not": both}), arguments);
        assert_eq!([json!({"a": 1}), json!({"b": 1}), json!({"a": 1, "b": 1})].map(not_both), [true, true, false]);
    }
}

#[test]
fn a_strict_grammar_lets_the_model_close_any_quote_around_an_example() {
    let model = Plain.model();
    let prompt = prepare(&model, strict(with_tools()));
    for (before, after) in [("\"", "\" is one."), ("“", "”"), ("<pre>\n", "\n</pre>"), ("<!-- ", " -->")] {
        assert!(allows(&model, &prompt, &[before, Plain.call(), after].concat()), "{before}");
    }
}

#[test]
fn gemma_writes_nested_values_in_its_own_way_and_is_held_to_their_schemas() {
    let point = json!({"type": "object", "properties": {"x": {"type": "number", "minimum": 0}, "Y": {"enum": ["a", 2]}}, "required": ["x"], "additionalProperties": false});
    let points = json!({"type": "array", "items": point, "minItems": 1, "maxItems": 2});
    let schema = json!({"properties": {"points": points, "any": {}, "a:b": {"type": ["string", "null"]}, "self": {"$ref": "#"}}});
    let model = Gemma.model();
    let prompt =
        prepare(&model, strict(Conversation { tools: vec![tool("f", schema)], ..choosing(ToolChoice::Required) }));
    let cases = [
        (json!({}), true),
        (json!({"points": [{"x": 1.5, "Y": "a"}, {"x": 0}], "any": [{"k": ["\"\n", -1, null]}, {}]}), true),
        (json!({"self": {"points": [{"x": 1, "Y": 2}]}}), true),
        (json!({"points": []}), false),
        (json!({"points": [{"x": 0}, {"x": 0}, {"x": 0}]}), false),
        (json!({"points": [{"x": -1}]}), false),
        (json!({"points": [{"Y": 2}]}), false),
        (json!({"points": [{"x": 1, "z": 1}]}), false),
        (json!({"self": {"points": 1}}), false),
    ];
    for (arguments, fits) in cases {
        let call = calling(Gemma, &arguments);
        assert_eq!(allows(&model, &prompt, &call), fits, "{call}\n{}", prompt.grammar);
        assert_eq!(parse(&mut prompt.parser.clone(), &encode(&model, &call)).calls, [("f".into(), arguments)]);
    }
    assert!(allows(&model, &prompt, "<|tool_call>call:f{<|\"|>a:b<|\"|>:null}<tool_call|>"));
}

#[test]
fn a_schema_whose_references_multiply_is_refused_before_it_is_spelled_out() {
    let reference = |level: usize| json!({"$ref": format!("#/$defs/{level}")});
    let lists = |level: usize| json!({"anyOf": vec![json!({"type": "array", "items": reference(level + 1)}); 20]});
    let mut levels: Value = (0..5).map(|level| (level.to_string(), lists(level))).collect();
    levels["5"] = json!({"type": "integer", "minimum": 1, "description": "x".repeat(100_000)});
    let tools = vec![tool("f", json!({"additionalProperties": reference(0), "$defs": levels}))];
    assert!(refusal(&Gemma.model(), strict(Conversation { tools, ..question() })).1.contains("larger"));
}

#[test]
fn minimax_m3_nests_elements_whose_types_come_from_the_schema() {
    let edit = json!({"type": "object", "properties": {"old": {"type": "string"}, "line": {"type": "integer"}}});
    let properties = json!({
        "edits": {"type": "array", "items": edit, "maxItems": 2},
        "none": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        "box": {"type": "object", "properties": {"item": {"type": "string"}}},
        "any": {},
    });
    let model = MiniMaxM3.model();
    let tools = vec![tool("f", json!({"properties": properties}))];
    let prompt = prepare(&model, strict(Conversation { tools, ..choosing(ToolChoice::Required) }));
    let edits = json!([{"old": "1", "line": 1}, {"old": "</old> <b>\n"}]);
    let arguments = json!({"edits": edits, "none": [], "box": {"item": ""}, "any": [{"a": 1}, [true]]});
    // It may also decline to reason.
    let text = calling(MiniMaxM3, &arguments).replace("<mm:think>Hm.", "");
    assert!(allows(&model, &prompt, &text), "{}", prompt.grammar);
    assert_eq!(parse(&mut prompt.parser.clone(), &encode(&model, &text)), parsed("", "", &[("f", arguments)]));
    for edits in [json!([{"line": "x"}]), json!([{}, {}, {}]), json!({"old": "1"})] {
        assert!(!allows(&model, &prompt, &calling(MiniMaxM3, &json!({"edits": edits}))), "{edits}");
    }
}
