//! Refuses an unknown field that is one typo away from a field that changes the output. Others are ignored.

use super::fields::Fields;
use super::unsupported::{TOP_LEVEL, UNSUPPORTED};
use crate::error::Result;
use crate::offload::check_cancelled;

/// Fields that change the output, and are in neither list of `unsupported`.
const OTHERS: [&str; 5] = ["model", "messages", "stream", "stream_options", "return_token_ids"];

/// Real fields of Anthropic, OpenRouter and LocalAI that only look like typos.
const LOOKALIKES: [&str; 4] = ["speed", "models", "mode", "threads"];

/// The settings whose objects have no names of the client's choosing, and the fields in those that change the output.
const SETTINGS: [&str; 8] =
    ["tools", "tool_choice", "text", "output_config", "output_format", "response_format", "reasoning", "thinking"];
const IN_SETTINGS: [&str; 12] = [
    "description",
    "parameters",
    "input_schema",
    "strict",
    "defer_loading",
    "disable_parallel_tool_use",
    "format",
    "json_schema",
    "schema",
    "effort",
    "max_tokens",
    "budget_tokens",
];

/// Fields of the history that clients also write in another style, as `toolCalls`.
const IN_HISTORY: [&str; 6] = ["tool_calls", "tool_call_id", "tool_use_id", "call_id", "is_error", "reasoning_content"];

/// A shorter name is one edit away from too many others.
const MIN_NAME_BYTES: usize = 4;

/// Takes a body of which nothing has been read.
pub fn refuse(fields: &Fields) -> Result<()> {
    refuse_among(fields, TOP_LEVEL.iter().chain(UNSUPPORTED).map(|&(name, _)| name).chain(OTHERS))
}

/// Takes an object inside the body's field `root`. In the history, which a client cannot take back, nothing is refused.
pub fn check_nested(root: &str, fields: &mut Fields) -> Result<()> {
    if SETTINGS.contains(&root) {
        return refuse_among(fields, IN_SETTINGS.into_iter());
    }
    for meant in IN_HISTORY.into_iter().filter(|_| matches!(root, "messages" | "input")) {
        let written = fields.names().find(|name| differs_in_style(name, meant)).map(String::from);
        if let Some(written) = written.filter(|_| fields.peek(meant).is_none()) {
            fields.rename(&written, meant);
        }
    }
    Ok(())
}

/// A typo is harmless beside the field that it stands for.
fn refuse_among(fields: &Fields, known: impl Iterator<Item = &'static str> + Clone) -> Result<()> {
    for name in fields.names().filter(|name| !known.clone().chain(LOOKALIKES).any(|known| known == *name)) {
        check_cancelled()?;
        if let Some(meant) =
            known.clone().find(|known| is_typo(name, known)).filter(|meant| fields.peek(meant).is_none())
        {
            return Err(fields.invalid(name, format!("is not a parameter; did you mean `{meant}`?")));
        }
    }
    Ok(())
}

/// As `maxTokens` and `max_tokens` do.
fn differs_in_style(name: &str, known: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_-".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    name.len() <= 2 * known.len() && letters(name).eq(letters(known))
}

/// Whether they differ by one Damerau-Levenshtein edit, or only in style.
fn is_typo(name: &str, known: &str) -> bool {
    let shared = name.bytes().zip(known.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    let is_one_edit = match (&name.as_bytes()[shared..], &known.as_bytes()[shared..]) {
        ([a, b, ours @ ..], [c, d, theirs @ ..]) if (a, b, ours) == (d, c, theirs) => true,
        (ours, theirs) => {
            ours.get(1..) == theirs.get(1..) || ours.get(1..) == Some(theirs) || theirs.get(1..) == Some(ours)
        }
    };
    known.len() >= MIN_NAME_BYTES && (is_one_edit || differs_in_style(name, known))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(body: Value) -> Result<()> {
        refuse(&Fields::parse(body.to_string().as_bytes())?)
    }

    #[test]
    fn a_typo_is_refused_with_both_names() {
        let cases = [
            ("temprature", "temperature"),
            ("temperatuer", "temperature"),
            ("Temperature", "temperature"),
            ("max_token", "max_tokens"),
            ("maxCompletionTokens", "max_completion_tokens"),
            ("stops", "stop"),
            ("tool_choise", "tool_choice"),
            ("mesages", "messages"),
        ];
        for (typo, meant) in cases {
            let error = check(json!({typo: 1})).unwrap_err().to_string();
            assert_eq!(error, format!("`{typo}` is not a parameter; did you mean `{meant}`?"));
            assert!(check(json!({typo: null})).is_ok() && check(json!({typo: 1, meant: 1})).is_ok());
        }
    }

    /// The fields of the hosted APIs, OpenRouter, vLLM, SGLang, llama.cpp and Ollama that are ignored here.
    #[test]
    fn fields_of_ordinary_clients_are_no_typos() {
        let names = "user metadata store service_tier prediction safety_identifier prompt_cache_key include speed \
            prompt_cache_retention max_tool_calls client_metadata cache_control inference_geo betas models route \
            provider transforms usage priority request_id session_id chat_id id rid extra_key truncation_side \
            stream_interval stream_reasoning spaces_between_special_tokens task n_keep n_discard id_slot dry_base \
            mirostat_tau mirostat_eta grammar_lazy timings_per_token return_progress keep_alive num_ctx tokens \
            return_token_strs v _";
        for name in names.split(' ') {
            assert!(check(json!({name: 1})).is_ok(), "{name}");
        }
    }
}
