//! Markup that is quoted is text, and a quote that is never closed hides nothing.

use super::*;

/// What stands before and after an example.
const QUOTES: [(&str, &str); 13] = [
    ("Press: <kbd>", "</kbd>"),
    ("So:\n```\n", "\n```"),
    ("So:\n\n```xml\n", "\n```\n\nNot run."),
    ("So:\r\n~~~ text\r\n", "\r\n~~~\r\n"),
    ("````md\n```\n", "\n```\n````"),
    ("1. So:\n     ```\n", "\n     ```"),
    ("- ```\n", "```"),
    ("Like this: ```xml\n", "\n```"),
    ("Like `", "`"),
    ("Like `` ", " ``, say."),
    ("A 5` pole.\nLike `", "`."),
    ("So:\n\n    ", ""),
    ("So:\n> ", ""),
];

/// These quote a reasoning's closer too.
const MARKS: [(&str, &str); 14] = [
    ("Like \"", "\"."),
    ("Like \"this one: ", " here\", say."),
    ("It's like '", "'."),
    ("Like “", "”, say."),
    ("Like ‘", "’"),
    ("So „", "“."),
    ("例如「", "」。"),
    ("<pre><code class=\"xml\">", "</code></pre>"),
    ("<!-- ", " -->"),
    ("So:\n<pre>\n\n", "\n\n</pre>"),
    ("<!--\n", "\n-->"),
    ("The <pre> tag has “", "”."),
    ("A ` is left, and “", "”."),
    ("Like \"`ls` in ", "\""),
];

const BLOCKS: [(&str, &str); 4] =
    [("So:\n- > ", ""), ("So:\n1. > > ", ""), ("So: \"\"\"\n", "\n\"\"\""), ("例如\"", "\"。")];

const STRAYS: [&str; 18] = [
    "Say \"\nso\n\"",
    "So:\n<pre>\nx\n",
    "Run \"ls\" on 'a', “b” and <code>c</code>: ",
    "The 5\" disk isn't the users'.",
    "He said \"go.\"",
    "Say \"a\n\nb,\"",
    "Not `\"` or `<!--`.",
    "In the '90s",
    "-> ",
    "A \"stray.\n",
    "A <code> tag.\n",
    "“Go”, “so\n",
    "A ` is left.",
    "A ` is left.\n",
    "So:\n```py\nx = 1\n",
    "~~~\n",
    "`a` and ``b``",
    "```\nx\n```",
];

/// The call alone, with its opener.
fn bare_call(family: Family) -> String {
    let call = family.call().replace(&family.reasoned(), "");
    if family == Llama { format!("<|python_tag|>{call}") } else { call }
}

/// A reply with this text and then this call.
fn announced(family: Family, text: &str, call: &str) -> String {
    let between = family.reasoned().split_once("Hm.").filter(|_| family.is_framed()).map(|(_, next)| next.to_owned());
    family.answer(&[text, &between.unwrap_or_default(), call].concat())
}

#[test]
fn an_example_is_text_and_a_call_after_it_is_a_call() {
    for family in FAMILIES {
        let (model, call) = (family.model(), bare_call(family));
        for (before, after) in QUOTES.iter().chain(&MARKS).chain(&BLOCKS) {
            let text = [before, call.as_str(), after].concat();
            assert_eq!(recut(&model, &family.answer(&text)), parsed(family.thought(), &text, &[]), "{family:?}");
            let mut both = recut(&model, &announced(family, &format!("{text}\n\nNow.\n"), &call));
            both.text.truncate(text.len());
            assert_eq!(both, parsed(family.thought(), &text, &[oslo()]), "{family:?}");
        }
    }
}

#[test]
fn a_call_in_mid_sentence_is_text_if_the_sentence_goes_on() {
    for family in [Hermes, Tags, Glm47, MiniMax, Dsml, Kimi, DeepSeekV31, Gemma] {
        let (model, call) = (family.model(), bare_call(family));
        for text in [format!("I could write {call} but I will not."), format!("Like **{call}{call}**")] {
            assert_eq!(recut(&model, &family.answer(&text)), parsed(family.thought(), &text, &[]));
        }
        for (before, after) in [("Let me see", ""), ("Let me see ", " \nDone."), ("Let me see. ", " Done.")] {
            assert_eq!(recut(&model, &family.answer(&[before, &call, after].concat())).calls.len(), 1, "{before}");
        }
    }
}

#[test]
fn a_quote_that_is_never_closed_swallows_no_call() {
    let city = "`a`\n```\nb";
    for family in FAMILIES {
        let model = family.model();
        let call =
            bare_call(family).replace("Oslo", &city.replace('\n', if family.has_bare_values() { "\n" } else { "\\n" }));
        for stray in STRAYS {
            let expected = parsed(family.thought(), stray.trim_end(), &[("weather", json!({"city": city}))]);
            assert_eq!(recut(&model, &announced(family, stray, &call)), expected, "{family:?}");
        }
    }
}

#[test]
fn a_call_with_no_marker_is_text_if_prose_follows() {
    for (family, opener) in [
        (Llama, "<|python_tag|>"),
        (OldMistral, "[TOOL_CALLS] "),
        (Mistral, "[TOOL_CALLS]"),
        (Granite, "<|tool_call|>"),
    ] {
        let call = bare_call(family).replace(opener, "");
        assert_eq!(recut(&family.model(), &format!("{call}\n")), parsed("", "", &[oslo()]));
        for text in [" is an example.", "\n\nThat is how."].map(|prose| call.clone() + prose) {
            assert_eq!(recut(&family.model(), &text), parsed("", &text, &[]));
        }
    }
}

#[test]
fn an_example_may_begin_by_ending_a_harmony_message() {
    let example = format!("<|end|><|start|>assistant{}", bare_call(Harmony));
    for text in [format!("Write `{example}"), format!("Write `Hm.{example}`."), format!("Write “{example}”.")] {
        assert_eq!(recut(&Harmony.model(), &Harmony.answer(&text)), parsed("Hm.", &text, &[]));
    }
    let thought = format!("Write `{example}`.");
    assert_eq!(recut(&Harmony.model(), &Harmony.answer("So.").replace("Hm.", &thought)), parsed(&thought, "So.", &[]));
}

#[test]
fn a_quote_that_the_prefill_opened_is_open_in_the_reply() {
    let continuing = |begun: &str| {
        let messages = vec![said("user", "Hi"), said("assistant", begun)];
        Conversation { continue_final_message: true, messages, ..with_tools() }
    };
    for family in FAMILIES {
        for (before, after) in [QUOTES[1], QUOTES[7], QUOTES[11], MARKS[3]] {
            let text = bare_call(family) + after;
            assert_eq!(reply(&family.model(), continuing(before), &text), parsed("", &text, &[]), "{family:?}");
        }
        let call = announced(family, "", &bare_call(family)).replace(&family.answer(""), "");
        assert_eq!(reply(&family.model(), continuing("```\nx\n```\n"), &call).calls.len(), 1, "{family:?}");
    }
    let reply = reply(&Tags.model(), continuing("<think>It is `"), "</think>`.</think>So.");
    assert_eq!(reply, parsed("</think>`.", "So.", &[]));
}

#[test]
fn a_fragment_of_a_call_in_a_quote_swallows_no_call() {
    for (family, fragment) in [(Tags, "<tool_call><function=f><parameter=KEY>"), (Hermes, "<tool_call>{\"name\": \"")] {
        // Only whole markup can stand on the line of a closing fence.
        for (before, after) in QUOTES[..10].iter().filter(|quote| quote.1 != "```") {
            let text = format!("{before}{fragment}{after}\n\nNow.");
            let reply = recut(&family.model(), &announced(family, &text, &bare_call(family)));
            assert_eq!(reply, parsed("Hm.", &text, &[oslo()]));
        }
    }
}

#[test]
fn a_call_in_an_open_fence_is_text_if_the_reply_is_cut_short_or_goes_on() {
    let (model, text) = (Hermes.model(), format!("```\n{HERMES_CALL}\n"));
    assert_eq!(parse(&mut prepare(&model, with_tools()).parser, &encode(&model, &text)), parsed("", &text, &[]));
    let text = text + "That is how.";
    assert_eq!(recut(&model, &text), parsed("", &text, &[]));
}

#[test]
fn a_quoted_closer_does_not_end_reasoning_and_an_unclosed_quote_does_not_keep_it_open() {
    for family in [Hermes, Tags, Gemma, Harmony, Atem, Mistral] {
        let model = family.model();
        let closer = model.caps.reasoning.unwrap().closer();
        let quoted =
            QUOTES[..10].iter().chain(&MARKS).map(|(before, after)| format!("{before}{closer}{after}\nPrivate."));
        for thought in quoted.chain(STRAYS.map(|stray| stray.trim_end().into())) {
            for answer in ["Done.", "Use `ls`:\n```\nls\n```\nDone."] {
                let text = family.answer(answer).replace("Hm.", &thought);
                assert_eq!(recut(&model, &text), parsed(&thought, answer, &[]), "{family:?}");
                let mut parser = prepare(&model, question()).parser;
                parse(&mut parser, &encode(&model, &format!("{text}<end>")));
                let through_closer = &text[..text.rfind(closer).unwrap() + closer.len()];
                assert!(family.is_framed() || parser.reasoning_tokens() == encode(&model, through_closer).len());
            }
        }
    }
}

#[test]
fn the_answer_streams_at_once_after_a_budget_has_cut_a_fence() {
    let model = Tags.model();
    let mut parser = prepare(&model, Conversation { thinking_budget: Some(5), ..question() }).parser;
    let deltas: Vec<_> = encode(&model, "```\nx\n</think>\n\nA").into_iter().flat_map(|id| parser.push(id)).collect();
    assert_eq!(deltas.last(), Some(&Delta::Text("A".into())));
}

#[test]
fn a_file_about_tool_calls_arrives_intact() {
    let examples = [Tags, Glm45, Hermes, Mistral].map(bare_call);
    let lines = [
        "Prose.",
        "```",
        "~~~",
        "A ` tick",
        "</think>",
        "Use `<parameter=city>` and `<tool_call>`.",
        "",
        "It is <parameter=KEY>",
    ];
    let parts: Vec<_> = examples.iter().map(String::as_str).chain(lines).collect();
    let models = FAMILIES.map(Family::model);
    let files = prop::collection::vec(
        prop::sample::select(parts.iter().map(|part| part.to_string()).collect::<Vec<_>>()),
        1..6,
    );
    proptest!(ProptestConfig { cases: 300, ..seeded() }, |(which in 0..FAMILIES.len(), file in files)| {
        let (family, file) = (FAMILIES[which], file.join("\n"));
        let written = if family.has_bare_values() { file.clone() } else { json!(file).to_string() };
        let call = family.call().replace(if family.has_bare_values() { "Oslo" } else { "\"Oslo\"" }, &written);
        let expected = parsed(family.thought(), "", &[("weather", json!({"city": file}))]);
        prop_assert_eq!(recut(&models[which], &call), expected);
    });
}

#[test]
fn closers_that_a_value_quotes_do_not_end_it() {
    for file in [
        "End so:\n```\n</parameter>\n</function>\n</tool_call>\n```\nDone.",
        "So: `</parameter></function></tool_call>`.",
    ] {
        let expected = parsed("Hm.", "", &[("weather", json!({"city": file}))]);
        assert_eq!(recut(&Tags.model(), &Tags.call().replace("Oslo", file)), expected);
    }
}

#[test]
fn any_mix_of_quotes_and_markup_parses_the_same_however_it_is_cut_and_loses_nothing() {
    let models = FAMILIES.map(Family::model);
    let bits =
        ["`", "```", "~~~", "\n", "\n\n", " ", "    ", "> ", "\"", "{", "😀", "</think>", "[/THINK]", "</tool_call>"];
    proptest!(ProptestConfig { cases: 500, ..seeded() }, |(which in 0..FAMILIES.len(), picks in prop::collection::vec(0..bits.len() + 4, 0..14))| {
        let call = bare_call(FAMILIES[which]);
        let pick = |&index: &usize| [&bits[..], &[&call, &call, &call[..call.len() / 2], &call[call.len() / 2..]]].concat()[index];
        let text: String = picks.iter().map(pick).collect();
        let reply = format!("{:?}", recut(&models[which], &text));
        let is_content = |tracer: &&str| !FAMILIES[which].is_framed() && (*tracer != "`" || !call.contains('`'));
        for tracer in ["😀", "`", "Oslo"].into_iter().filter(is_content) {
            prop_assert_eq!(reply.matches(tracer).count(), text.matches(tracer).count(), "{}", text);
        }
    });
}
