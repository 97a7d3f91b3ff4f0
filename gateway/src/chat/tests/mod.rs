//! Small models of each format. tests/e2e/chat/test_chat_templates.py has the published templates.

mod grammars;
mod parsing;
mod prompts;

use std::sync::Arc;

use serde_json::{Value, json};
use spillway_proto::ModelMetadata;

use super::prompt::Prompt;
use super::*;
use crate::testing::byte_level_tokenizer;

const STOP: u32 = 256;
const CONTEXT: u32 = 10_000;

/// Ordinary tokens of several bytes, which straddle the edges of markup. Text is never encoded to them.
const STRADDLERS: [&str; 12] = [">\n", "\n<", "\n\n", ".<", "</", "l>", "}\n", "\"}", "{\"", "to", " to=", "ool_c"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Family {
    Hermes,
    /// Its prompt opens the reasoning.
    Tags,
    Glm45,
    Glm47,
    MiniMax,
    MiniMaxM3,
    Kimi,
    DeepSeekV3,
    DeepSeekV31,
    Dsml,
    Gemma,
    Harmony,
    Atem,
    Granite,
    OldMistral,
    Mistral,
    Llama,
    /// It knows nothing of tools, and has no token for them.
    Plain,
}

use Family::*;

const FAMILIES: [Family; 18] = [
    MiniMaxM3,
    Hermes,
    Tags,
    Glm45,
    Glm47,
    MiniMax,
    Kimi,
    DeepSeekV3,
    DeepSeekV31,
    Dsml,
    Gemma,
    Harmony,
    Atem,
    Granite,
    OldMistral,
    Mistral,
    Llama,
    Plain,
];

impl Family {
    /// What gives the format away in a template, how its generation prompt ends, and its special and other tokens.
    fn traits(self) -> (&'static str, &'static str, &'static [&'static str], &'static [&'static str]) {
        const QWEN: &[&str] = &["<think>", "</think>", "<tool_call>", "</tool_call>"];
        const HARMONY: &[&str] =
            &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
        const GLM: &[&str] = &[
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ];
        const DEEPSEEK: &[&str] = &[
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁call▁end｜>",
            "<｜tool▁sep｜>",
        ];
        match self {
            MiniMaxM3 => (
                "<mm:think> ]<]minimax[>[ <invoke name=",
                "",
                &["<tool_call>", "</tool_call>"],
                &["<mm:think>", "</mm:think>", "]<]minimax[>["],
            ),
            Kimi => (
                "<|tool_calls_section_begin|> <|tool_call_argument_begin|>",
                "",
                &[],
                &[
                    "<|tool_calls_section_begin|>",
                    "<|tool_calls_section_end|>",
                    "<|tool_call_begin|>",
                    "<|tool_call_argument_begin|>",
                    "<|tool_call_end|>",
                ],
            ),
            DeepSeekV3 => ("<｜tool▁calls▁begin｜> <｜tool▁sep｜> ```json", "", &[], DEEPSEEK),
            DeepSeekV31 => ("<｜tool▁calls▁begin｜> <｜tool▁sep｜>", "", &[], DEEPSEEK),
            Dsml => ("<｜DSML｜function_calls>", "<think>", &[], &["<think>", "</think>", "｜DSML｜"]),
            Glm45 => ("<think> <tool_call> <arg_key></arg_key>\n<arg_value>", "", &[], GLM),
            Glm47 => ("<tool_call> <arg_key></arg_key><arg_value>", "<think>", &[], GLM),
            Hermes => (r#"<think> <tool_call> "arguments":"#, "", &[], QWEN),
            Tags => ("<tool_call> <function= <parameter=", "<think>\n", &[], QWEN),
            Harmony => ("<|channel|>analysis <|call|>", "<|start|>assistant", HARMONY, &[]),
            MiniMax => (
                "<minimax:tool_call> <invoke name=",
                "<think>\n",
                &[],
                &["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"],
            ),
            Gemma => (
                r#"<|channel>thought <|tool_call> <tool_call|> <|"|>"#,
                "",
                &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", r#"<|"|>"#],
                &[],
            ),
            Atem => (
                "<|start|>assistant to=self<|message|> <atem:invoke name=",
                "<|start|>assistant",
                &["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"],
                &[],
            ),
            Granite => ("<|start_of_role|> <|tool_call|>", "", &["<|tool_call|>"], &[]),
            OldMistral => ("[TOOL_CALLS]", "", &["[TOOL_CALLS]"], &[]),
            Mistral => (
                "[THINK] [TOOL_CALLS] [ARGS]",
                "",
                &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
                &[],
            ),
            Llama => (r#"<|start_header_id|> "parameters":"#, "", &["<|python_tag|>", "<|eom_id|>"], &[]),
            Plain => ("", "", &[], &[]),
        }
    }

    fn template(self) -> String {
        let (signs, suffix, ..) = self.traits();
        let (tools, calls) = match self {
            Plain => ("", ""),
            _ => (
                "{% if tools %}{{ tools | tojson }}<end>{% endif %}",
                "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}",
            ),
        };
        let turns = ["{% for m in messages %}{{ m.role }}: {{ m.content }}", calls, "<end>{% endfor %}"].concat();
        ["{# ", signs, " #}", tools, &turns, "{% if add_generation_prompt %}assistant: ", suffix, "{% endif %}"]
            .concat()
    }

    fn model(self) -> Arc<Model> {
        self.model_with(&self.template(), Parsers::default())
    }

    fn model_with(self, template: &str, parsers: Parsers) -> Arc<Model> {
        let (.., special, other) = self.traits();
        let mut tokenizer = byte_level_tokenizer();
        let end = tokenizer["added_tokens"][0].clone();
        let straddlers = STRADDLERS.map(|text| text.replace('\n', "Ċ").replace(' ', "Ġ"));
        tokenizer["model"]["vocab"]["<end>"] = STOP.into();
        for (text, id) in straddlers.iter().zip(STOP + 1..) {
            tokenizer["model"]["vocab"][text] = id.into();
        }
        let mut vocab_size = STOP + 1 + STRADDLERS.len() as u32;
        for text in special.iter().chain(other) {
            let mut token = end.clone();
            (token["id"], token["content"], token["special"]) =
                (vocab_size.into(), json!(text), special.contains(text).into());
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
            vocab_size += 1;
        }
        let metadata = ModelMetadata {
            tokenizer_json: tokenizer.to_string().into_bytes(),
            chat_template: Some(template.into()),
            stop_token_ids: if self.is_framed() { vec![STOP] } else { Vec::new() },
            vocab_size,
            ..ModelMetadata::default()
        };
        Arc::new(Model::new(metadata, String::new(), parsers).unwrap())
    }

    /// A reply that reasons if it can, and then asks for the weather in Oslo.
    fn call(self) -> &'static str {
        match self {
            Hermes => {
                "<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>"
            }
            Tags => {
                "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
            }
            Harmony => {
                "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{\"city\": \"Oslo\"}"
            }
            Glm45 => {
                "<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
            }
            Glm47 => "Hm.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
            MiniMax => {
                "Hm.\n</think>\n\n<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">Oslo</parameter>\n</invoke>\n</minimax:tool_call>"
            }
            MiniMaxM3 => {
                "<mm:think>Hm.</mm:think>]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name=\"weather\">]<]minimax[>[<city>Oslo]<]minimax[>[</city>]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>"
            }
            Kimi => {
                "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{\"city\": \"Oslo\"}<|tool_call_end|><|tool_calls_section_end|>"
            }
            DeepSeekV3 => {
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{\"city\": \"Oslo\"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
            DeepSeekV31 => {
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"city\": \"Oslo\"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
            Dsml => {
                "Hm.</think>\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>"
            }
            Gemma => "<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|\"|>Oslo<|\"|>}<tool_call|>",
            Atem => {
                " to=self<|message|>Hm.<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>\n<atem:invoke name=\"weather\">\n<atem:parameter name=\"city\">Oslo</atem:parameter>\n</atem:invoke>\n</atem:function_calls>"
            }
            Granite => r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]"#,
            OldMistral => r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]"#,
            Mistral => r#"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}"#,
            Llama => r#"{"name": "weather", "parameters": {"city": "Oslo"}}"#,
            Plain => "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>",
        }
    }

    /// A reply that reasons if it can, and then answers.
    fn answer(self, text: &str) -> String {
        let reasoning = match self {
            Hermes => "<think>\nHm.\n</think>\n\n",
            Tags | MiniMax => "Hm.\n</think>\n\n",
            Gemma => "<|channel>thought\nHm.\n<channel|>",
            Atem => " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>",
            Harmony => "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
            Glm45 => "<think>Hm.</think>\n",
            MiniMaxM3 => "<mm:think>Hm.</mm:think>",
            Glm47 => "Hm.</think>",
            Dsml => "Hm.</think>\n\n",
            Mistral => "[THINK]Hm.[/THINK]",
            _ => "",
        };
        [reasoning, text].concat()
    }

    /// What comes before a call in a reply that reasons if it can.
    fn reasoned(self) -> String {
        self.answer("").replace("<|channel|>final<|message|>", "").replace(" to=user<|message|>", "")
    }

    /// Whether its calls have their strings without escapes.
    fn has_bare_values(self) -> bool {
        matches!(self, Tags | Glm45 | Glm47 | MiniMax | MiniMaxM3 | Dsml | Gemma | Atem)
    }

    fn is_framed(self) -> bool {
        matches!(self, Harmony | Atem)
    }

    fn thought(self) -> &'static str {
        if self.answer("").is_empty() { "" } else { "Hm." }
    }
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters: Some(parameters), ..Tool::default() }
}

fn question() -> Conversation {
    Conversation { messages: vec![said("user", "Hi")], ..Conversation::default() }
}

fn with_tools() -> Conversation {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    Conversation {
        tools: vec![tool("weather", schema), Tool { name: "weather_now".into(), ..Tool::default() }],
        ..question()
    }
}

fn prepare(model: &Arc<Model>, conversation: Conversation) -> Prompt {
    conversation.prepare(model, CONTEXT, None).unwrap()
}

/// The parameter that is blamed, and the message.
fn refusal(model: &Arc<Model>, conversation: Conversation) -> (String, String) {
    let error = conversation.prepare(model, CONTEXT, None).err().expect("it was not refused");
    assert_eq!(error.kind().0, 400);
    (error.param().unwrap_or_default().into(), error.to_string())
}

fn encode(model: &Model, text: &str) -> Vec<u32> {
    model.vocabulary.encode(text, false).unwrap()
}

fn decode(model: &Model, tokens: &[u32]) -> String {
    String::from_utf8_lossy(&tokens.iter().flat_map(|&id| model.vocabulary.bytes(id, false)).collect::<Vec<_>>()).into()
}

/// A reply's deltas, joined as a client joins them.
#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
}

fn parsed(reasoning: &str, text: &str, calls: &[(&str, Value)]) -> Parsed {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Parsed { reasoning: reasoning.into(), text: text.into(), calls }
}

fn parse(parser: &mut Parser, tokens: &[u32]) -> Parsed {
    let mut deltas: Vec<_> = tokens.iter().flat_map(|&id| parser.push(id)).collect();
    deltas.extend(parser.finish());
    let mut whole = Parsed::default();
    for delta in deltas {
        match delta {
            Delta::Reasoning(text) | Delta::Text(text) if text.is_empty() => panic!("a delta is empty"),
            Delta::Reasoning(text) => whole.reasoning += &text,
            Delta::Text(text) => whole.text += &text,
            Delta::Call { name, .. } => whole.calls.push((name, Value::Null)),
            Delta::Arguments(json) => whole.calls.last_mut().unwrap().1 = serde_json::from_str(&json).unwrap(),
        }
    }
    whole
}
