//! Whatever slips in the markup of bare values, a call is delivered as it was meant, or else comes back as text.

use super::typos::with_note;
use super::*;

const MARKED: [Family; 6] = [Glm45, Glm47, MiniMax, Dsml, Gemma, Atem];

fn note(path: &str, text: &str) -> (&'static str, Value) {
    ("note", json!({"path": path, "text": text}))
}

/// A sound call, with any header.
fn written(family: Family, (name, arguments): &(&str, Value)) -> String {
    let format = CallFormat::detect(&family.template()).unwrap();
    let header = if family == Atem { format!(" to={name}<|message|>") } else { String::new() };
    header + &format.write(&[&json!({"name": name, "arguments": arguments})], &str::to_owned)
}

/// Gives what a reply means that reasons and then has some markup.
fn reader(family: Family) -> impl Fn(&str) -> Parsed {
    let model = family.model();
    let parser = prepare(&model, with_note()).parser;
    move |text| parse(&mut parser.clone(), &encode(&model, &format!("{}{text}<end>", family.reasoned())))
}

/// Where a call has the tags that name nothing.
fn tags(call: &str) -> Vec<std::ops::Range<usize>> {
    let tags = call.match_indices('<').filter_map(|(at, _)| Some(at..at + call[at..].find('>')? + 1));
    tags.filter(|tag| !call[tag.clone()].contains('=')).collect()
}

#[test]
fn a_slip_with_one_reading_is_repaired_for_a_listed_tool_only() {
    let cases = [
        (Glm45, "</arg_value>\n<arg_key>", "\n<arg_key>"),
        (Glm45, "</arg_value>", ""),
        (Glm45, "</arg_key>", ""),
        (Glm45, "<arg_value>", ""),
        (Glm45, "<arg_key>", ""),
        (Glm47, "<tool_call>", ""),
        (Glm47, "</arg_key>", "</arg_value>"),
        (Glm47, "</arg_value>", "</arg_key>"),
        (Glm47, "</arg_value>", "<arg_value>"),
        (Glm47, "</arg_value>", "</arg_val>"),
        (Glm47, "<arg_value>", "<arg_vaule>"),
        (Glm47, "a</arg_value>", "a</path>"),
        (MiniMax, "<minimax:tool_call>\n", ""),
        (Dsml, "<｜DSML｜function_calls>\n", ""),
        (Dsml, "</｜DSML｜parameter>", ""),
        (Dsml, "</｜DSML｜parameter>", "</parameter>"),
        (Dsml, "</｜DSML｜invoke>", ""),
        (Kimi, "<|tool_calls_section_begin|>", ""),
        (Kimi, "<|tool_call_end|>", ""),
        (MiniMaxM3, "]<]minimax[>[<tool_call>\n", ""),
        (MiniMaxM3, "]<]minimax[>[</path>", ""),
        (MiniMaxM3, "]<]minimax[>[</invoke>\n", ""),
        (MiniMaxM3, "<text>", ""),
        (DeepSeekV3, "<｜tool▁call▁end｜>", ""),
        (MiniMax, "</parameter>", ""),
        (MiniMax, "</parameter>", "</paramter>"),
        (MiniMax, "a</parameter>", "a</path>"),
        (MiniMax, "</invoke>", ""),
        (MiniMax, "</invoke>", "</invok>"),
        (MiniMax, "parameter name=", "parameter="),
        (MiniMax, "parameter name=", "parameter nme="),
        (MiniMax, "\"", ""),
        (Atem, "<atem:function_calls>", ""),
        (Atem, "</atem:function_calls>", ""),
        (Atem, "<|message|>", ""),
        (Atem, "</atem:parameter>", ""),
        (Atem, "</atem:parameter>", "</parameter>"),
        (Atem, "<atem:parameter", "<parameter"),
        (Atem, "</atem:invoke>", "</invoke>"),
        (Gemma, "<|tool_call>", ""),
        (Gemma, "call:", ""),
        (Gemma, "<|\"|>", "\""),
        (Gemma, "<|\"|>", "'"),
        (Gemma, "<|\"|>}", "}"),
        (Gemma, "<|\"|>}", ""),
        (Gemma, "<|\"|>,", ","),
        (Gemma, ":<", "<"),
        (Gemma, "}", ""),
        (Gemma, "}", ",}"),
    ];
    for (family, right, wrong) in cases {
        let (read, text) = (reader(family), written(family, &note("a", "b\nc")).replace(right, wrong));
        assert_eq!(read(&text), parsed(family.thought(), "", &[note("a", "b\nc")]), "{text}");
        let unlisted = text.replace("note", "other");
        assert_eq!(read(&unlisted), parsed(family.thought(), &unlisted, &[]));
    }
}

#[test]
fn a_call_may_lack_what_says_nothing() {
    let cases = [
        (Dsml, " string=\"true\""),
        (Kimi, "functions."),
        (Kimi, ":0"),
        (DeepSeekV3, "```json"),
        (DeepSeekV31, "<｜tool▁calls▁end｜>"),
    ];
    for (family, part) in cases {
        let text = written(family, &note("a", "b")).replace(part, "");
        assert_eq!(reader(family)(&text), parsed(family.thought(), "", &[note("a", "b")]), "{text}");
    }
}

#[test]
fn markup_with_two_readings_is_text() {
    let cases = [
        (
            Glm47,
            "<tool_call>note<arg_key>path</arg_key><arg_value>See <arg_key>text</arg_key> here</arg_value></tool_call>",
        ),
        (
            Glm47,
            "<tool_call>note<arg_key>path</arg_key><arg_value>a<arg_key>other</arg_key><arg_value>b</arg_value></tool_call>",
        ),
        (Glm47, "<tool_call>note<arg_key>path</arg_key><arg_value>a</value></tool_call>"),
        (Glm47, "<tool_call>note<arg_key>path</arg_key><arg_value>/tmp"),
        (MiniMax, "<minimax:tool_call><invoke name=\"note\"><parameter name=\"path\">/tmp"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a,other:<|\"|>b<|\"|>}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a\",text:<|\"|>b<|\"|>}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a,n:1,text:<|\"|>b<|\"|>}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a}call:note{text:1}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{patha<|\"|>}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a,text:7}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:<|\"|>a<|\"|>,path:<|\"|>b<|\"|>}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:{a:1,text:2}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:a}<tool_call|>"),
        (Gemma, "<|tool_call>call:note{path:1"),
        (Gemma, "call:note{path:1}"),
    ];
    for (family, text) in cases {
        assert_eq!(reader(family)(text), parsed("Hm.", text, &[]));
    }
    let misaddressed = Atem.call().replace("to=weather", "to=weather_now");
    assert_eq!(recut(&Atem.model(), &misaddressed).calls, []);
}

#[test]
fn whichever_two_tags_are_dropped_no_call_is_delivered_that_was_not_meant() {
    let mut wrong = Vec::new();
    for (family, (path, text)) in MARKED.into_iter().flat_map(|it| [(it, ("a", "b")), (it, ("", "<p>text</p>"))]) {
        let (read, meant) = (reader(family), [note(path, text), note("c", "d")]);
        let between = if family == Atem { "<|eom|><|start|>assistant" } else { "" };
        let calls = meant.each_ref().map(|call| written(family, call)).join(between);
        let mut tags = tags(&calls);
        tags.retain(|tag| !["<p>", "</p>", "<|eom|>", "<|start|>"].contains(&&calls[tag.clone()]));
        for (first, second) in (0..tags.len()).flat_map(|first| (first..tags.len()).map(move |it| (first, it))) {
            let mut said = calls.clone();
            said.replace_range(tags[second].clone(), "");
            if first != second {
                said.replace_range(tags[first].clone(), "");
            }
            let (reply, mut meant) = (read(&said), meant.iter());
            // Without two of its quotes, a call of Gemma's may be another that is just as sound.
            let is_sound = |found: &Value| family == Gemma && said.contains(&written(family, &("note", found.clone())));
            let is_meant = reply.calls.iter().all(|(_, found)| is_sound(found) || meant.any(|(_, it)| it == found));
            let is_right = is_meant && (reply.calls.len() == 2 || reply.text.contains("note"));
            wrong.extend((!is_right).then(|| format!("{said:?} {reply:?}")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_slip_of_one_letter_in_a_tag_changes_an_argument() {
    let mut wrong = Vec::new();
    for family in MARKED {
        let (read, call) = (reader(family), written(family, &note("1", "2")));
        let tags = call.match_indices('<').filter_map(|(at, _)| Some(at..=at + call[at..].find(['=', '>'])?));
        // The outermost tags are one token each, or in DSML leave their letters as text before a sound call.
        let is_inner = |tag: &str| !["tool_call", "|", "｜function_calls"].iter().any(|part| tag.contains(part));
        for at in tags.filter(|tag| is_inner(&call[tag.clone()])).flatten() {
            let Some(own) = call.get(at..).and_then(|rest| rest.chars().next()) else { continue };
            for letter in ["", " ", "x", "/", &own.to_string().repeat(2)] {
                let text = [&call[..at], letter, &call[at + own.len_utf8()..]].concat();
                // These have whole tags, around a text that ends in `<` or begins with `>`.
                if text.contains("<<") || text.contains(">>") {
                    continue;
                }
                let reply = read(&text);
                let is_right = reply == parsed("Hm.", "", &[note("1", "2")]) || reply == parsed("Hm.", &text, &[]);
                wrong.extend((!is_right).then(|| format!("{text:?} {reply:?}")));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_value_keeps_its_edges_and_the_tags_that_it_pairs() {
    for family in MARKED {
        for value in ["\n a \n", "<parameter name=\"a\" value=\"b\"/>\n<parameter name=\"c\">d</parameter>", "},x:{"] {
            assert_eq!(reader(family)(&written(family, &note("", value))), parsed("Hm.", "", &[note("", value)]));
        }
    }
}

#[test]
fn gemmas_values_nest_and_its_keys_may_have_quotes() {
    let call =
        "<|tool_call>call:a:b{n:-1.5e3, two words:[{x:null},[],True],<|\"|>k:<|\"|>:{},\"q\":\"<|\\\"|>\"}<tool_call|>";
    let arguments = json!({"n": -1.5e3, "two words": [{"x": null}, [], true], "k:": {}, "q": "<|\"|>"});
    let conversation = Conversation { tools: vec![tool("a:b", json!({}))], ..question() };
    assert_eq!(reply(&Gemma.model(), conversation, call), parsed("", "", &[("a:b", arguments)]));
}

#[test]
fn gemmas_label_is_no_reasoning() {
    for (said, thought) in [("thought\n", ""), ("thought\nthought\n", "thought"), ("though", ""), ("thus", "thus")] {
        assert_eq!(recut(&Gemma.model(), &format!("<|channel>{said}<channel|>So.")), parsed(thought, "So.", &[]));
    }
}

#[test]
fn a_message_to_the_user_may_announce_calls() {
    let [announced, call] = [Atem.answer("So."), Atem.call().replace(&Atem.reasoned(), "")];
    let text = [announced, call.clone(), call].join("<|eom|><|start|>assistant");
    assert_eq!(recut(&Atem.model(), &text), parsed("Hm.", "So.", &[oslo(), oslo()]));
}
