//! Chat templates, rendered as transformers renders them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use serde_json::{Map, Value as Json};

use super::tojson::{python_float, tojson};
use crate::json::restore_numbers;

const NAME: &str = "chat template";

/// One unit buys an instruction or 64 bytes, so this bounds both the time and the memory of a render. The gpt-oss
/// template needs the most, and renders 900 tool calls within it.
const FUEL: u64 = 10_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    special_tokens: Vec<(String, String)>,
    /// It takes content only as a list of parts, as SmolVLM's first template does.
    needs_parts: bool,
}

impl ChatTemplate {
    /// `special_tokens` are variables such as `bos_token`.
    pub fn new(source: &str, special_tokens: impl IntoIterator<Item = (String, String)>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        // Debug information would copy the conversation into error messages.
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", |state: &State, value: &Value| match python_float(value) {
            Some(text) => Ok(text.into()),
            None => minijinja::filters::string(state, value),
        });
        environment.set_formatter(|out, state, value| match python_float(value) {
            Some(text) => Ok(out.write_str(&text)?),
            None => minijinja::escape_formatter(out, state, value),
        });
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // These two follow Python, where None cannot be iterated and whatever has a length is a sequence.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
        });
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        environment.add_global("add_generation_prompt", true);
        let special_tokens: Vec<_> = special_tokens.into_iter().collect();
        for (name, token) in special_tokens.clone() {
            environment.add_global(name, token);
        }
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        let mut template = Self { environment, source: source.into(), special_tokens, needs_parts: false };
        let shows = |content: Json| {
            let text = template.render(&[serde_json::json!({"role": "user", "content": content})], &Map::new());
            text.is_ok_and(|text| text.contains("zqprobe"))
        };
        template.needs_parts = source.contains("image") && !shows("zqprobe".into()) && shows(as_parts("zqprobe"));
        Ok(template)
    }

    /// Another template for the same model, whose special tokens are written as `spell` says.
    pub fn with_source(&self, source: &str, spell: impl Fn(&str) -> String) -> Result<Self, Error> {
        Self::new(source, self.special_tokens.iter().map(|(name, token)| (name.clone(), spell(token))))
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it looks for a variable of this name.
    pub fn reads(&self, variable: &str) -> bool {
        self.environment
            .get_template(NAME)
            .is_ok_and(|template| template.undeclared_variables(false).contains(variable))
    }

    /// The prompt for the assistant's next turn. `variables` override everything but the messages.
    pub fn render(&self, messages: &[Json], variables: &Map<String, Json>) -> Result<String, Error> {
        let variables = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let messages = messages.iter().map(|given| match given["content"].as_str().filter(|_| self.needs_parts) {
            Some(text) => {
                let mut given = given.clone();
                given["content"] = as_parts(text);
                message(&given)
            }
            None => message(given),
        });
        let context = Value::from_pairs(variables.chain([("messages", messages.collect())]));
        self.environment.get_template(NAME)?.render(context).map(restore_numbers)
    }
}

fn as_parts(text: &str) -> Json {
    serde_json::json!([{"type": "text", "text": text}])
}

/// Clients and templates disagree on what an earlier turn's reasoning is called, so it goes under each name.
fn message(message: &Json) -> Value {
    let names = ["reasoning_content", "thinking", "reasoning"];
    let (Some(fields), Some(reasoning)) = (message.as_object(), names.iter().find_map(|name| message.get(name))) else {
        return Serde(message).into();
    };
    let mut fields = fields.clone();
    fields.entry("thinking").or_insert_with(|| reasoning.clone());
    fields.insert("reasoning_content".into(), reasoning.clone());
    Serde(fields).into()
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, "strftime_now got an unknown format"))?;
    Ok(text)
}

/// `{% generation %}` only marks text for training. A plain scope renders the same and trims the same whitespace.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim()) {
        Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
        _ => tag.into(),
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str, variables: Json) -> Result<String, Error> {
        let answer = json!({"role": "assistant", "content": "Yo", "reasoning": "Hm"});
        let messages = [json!({"role": "user", "content": " Hi <b> "}), answer];
        let template = ChatTemplate::new(source, [("bos_token".into(), "<s>".into())])?;
        template.render(&messages, variables.as_object().unwrap())
    }

    /// The expected texts are what transformers renders.
    #[test]
    fn renders_like_transformers() {
        let data = json!({"x": {"b": [1, 2.0, 1e-7, 1e16], "a": "é<'\n😀", "c": {}, "d": null}});
        let cases = [
            ("{{ bos_token }}{{ messages[0].content.strip().upper() }}\n", "<s>HI <B>"),
            ("  {% for m in messages[::-1] %}\r\n{{ m.role }}\r\n  {% endfor %}\n", "assistant\nuser\n"),
            ("{% for m in messages %}{{ loop.nextitem.role }}{% break %}{% endfor %}", "assistant"),
            ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
            ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
            ("{{ x | tojson }}", r#"{"b": [1, 2.0, 1e-07, 1e+16], "a": "é<'\n😀", "c": {}, "d": null}"#),
            ("{% for n in x.b %}{{ n }} {{ n | string }} {% endfor %}", "1 1 2.0 2.0 1e-07 1e-07 1e+16 1e+16 "),
            ("{{ x.d }} {{ x.d | string }} {{ x.a | string }}{{ x.e }}", "None None é<'\n😀"),
            ("{{ x.a | tojson(ensure_ascii=true) }}", r#""\u00e9<'\n\ud83d\ude00""#),
            ("{{ {'k': [true], 'e': []} | tojson(indent=1) }}", "{\n \"k\": [\n  true\n ],\n \"e\": []\n}"),
            ("{{ {'k': 1, 'e': 2} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"e":2,"k":1}"#),
            ("{{ messages[1].thinking }} {{ messages[1].reasoning_content }}", "Hm Hm"),
            ("{{ strftime_now('%Y') | length }}", "4"),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source, data.clone()).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn variables_override_defaults_but_not_messages() {
        let variables = json!({"add_generation_prompt": false, "messages": []});
        assert_eq!(render("{{ add_generation_prompt }} {{ messages | length }}", variables).unwrap(), "False 2");
    }

    #[test]
    fn a_refusal_keeps_its_message() {
        let error = render("{{ raise_exception('Roles must alternate') }}", json!({})).unwrap_err();
        assert!(error.to_string().contains("Roles must alternate"), "{error}");
    }

    #[test]
    fn a_runaway_template_runs_out_of_fuel() {
        let source = "{% for a in range(9999) %}{% for b in range(9999) %}{{ 'x' * 9999 }}{% endfor %}{% endfor %}";
        assert_eq!(render(source, json!({})).unwrap_err().kind(), ErrorKind::OutOfFuel);
    }
}
