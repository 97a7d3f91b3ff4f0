//! Where a model keeps its chat templates, and which of them a request gets.

use std::path::Path;

use serde_json::Value;

use crate::{Result, Settings, files};

/// The template that transformers takes for a request with tools. It chooses no other by itself.
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
const KEY: &str = "chat_template";

/// `settings` are those of `tokenizer_config.json`.
pub(crate) fn read(folder: &Path, settings: &Settings) -> Result<Option<String>> {
    let file = |name| Some(folder.join(name)).filter(|path| files::is_listed(path)).map(|path| files::read_text(&path));
    let (default, for_tools) = match file("chat_template.jinja").transpose()? {
        Some(default) => (Some(default), None),
        None if settings.value(KEY).is_some() => embedded(settings)?,
        None => embedded(&Settings::read_optional(&folder.join("chat_template.json"))?)?,
    };
    Ok(combine(default, file(TOOL_TEMPLATE_FILE).transpose()?.or(for_tools)))
}

/// For a weights file that could hold a template, but has none.
pub(crate) fn beside(folder: &Path) -> Result<Option<String>> {
    read(folder, &Settings::new(folder, Default::default()))
}

/// One template that renders as `for_tools` does if there are tools, and otherwise as `default`.
pub(crate) fn combine(default: Option<String>, for_tools: Option<String>) -> Option<String> {
    // Jinja reads every line ending as \n, so a checkout with CRLF must give the same prompts.
    let normalize = |template: Option<String>| {
        template.filter(|text| !text.trim().is_empty()).map(|text| text.replace("\r\n", "\n").replace('\r', "\n"))
    };
    let (default, for_tools) = (normalize(default)?, normalize(for_tools));
    let Some(for_tools) = for_tools else { return Some(default) };
    // Jinja drops a template's last newline, the one after a tag, and the indentation before a tag.
    let branch = |text: &str| format!("\n{}{{{{ '' }}}}", text.strip_suffix('\n').unwrap_or(text));
    Some(format!("{{% if tools %}}{}{{% else %}}{}{{% endif %}}", branch(&for_tools), branch(&default)))
}

/// The default template, and the one for tools.
fn embedded(settings: &Settings) -> Result<(Option<String>, Option<String>)> {
    let Some(value) = settings.value(KEY) else { return Ok((None, None)) };
    let named = |name: &str| {
        let template = match value {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"]),
            Value::Object(named) => named.get(name),
            _ => Some(value).filter(|_| name == "default"),
        };
        template.and_then(Value::as_str).map(String::from)
    };
    match named("default") {
        None => Err(settings.refuse(KEY, "it must be text, or a list with a template named \"default\"")),
        default => Ok((default, named("tool_use"))),
    }
}
