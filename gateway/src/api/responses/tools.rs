//! The kinds of tool that Responses has, each offered to the model as a plain function.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::api::common::fields::Fields;
use crate::api::common::messages::introduce;
use crate::api::common::parameters;
use crate::chat::{Notices, Tool, is_name, regular};
use crate::error::{ApiError, Result};

pub const TOOL_SEARCH: &str = "tool_search";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Function,
    /// Takes free text.
    Custom,
    /// Asks the client for more tools.
    Search,
}

/// A tool as the client knows it.
#[derive(Debug, Clone, Default)]
pub struct Callable {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Default)]
pub struct ToolSet {
    pub tools: Vec<Tool>,
    /// By the names that the model knows.
    pub callables: HashMap<String, Callable>,
    /// The complaint about the first tool that was left out.
    pub left_out: Option<ApiError>,
    /// The types of those that the model is left without.
    pub omitted: Vec<String>,
}

/// Whether OpenAI would run this tool, and Codex lists it beside its own without being asked to.
pub fn is_left_out(kind: Option<&Value>, execution: Option<&Value>) -> bool {
    let kind = kind.and_then(Value::as_str).unwrap_or_default();
    kind.starts_with("web_search")
        || kind == "image_generation"
        || kind == TOOL_SEARCH && execution.is_none_or(|by| by != "client")
}

/// The name that the model knows a tool by. Templates have no namespaces, and `functions` is the default one.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

impl ToolSet {
    /// Adds those in the field `tools`, and returns their names. A name that is known keeps its first meaning.
    pub fn read(&mut self, fields: &mut Fields) -> Result<Vec<String>> {
        let mut names = Vec::new();
        fields.objects("tools")?.into_iter().try_for_each(|tool| self.read_one(tool, &mut names))?;
        Ok(names)
    }

    fn read_one(&mut self, mut tool: Fields, names: &mut Vec<String>) -> Result<()> {
        if is_left_out(tool.peek("type"), tool.peek("execution")) {
            self.left_out.get_or_insert_with(|| foreign(&tool));
            self.omitted.extend(tool.text("type").filter(|kind| kind != TOOL_SEARCH));
        } else if tool.peek("type").is_some_and(|kind| kind == "namespace") {
            let (namespace, mut purpose) = (tool.required_string("name")?, tool.string("description")?);
            for member in tool.objects("tools")? {
                names.push(self.add(member, Some(&namespace), purpose.take())?);
            }
        } else {
            names.push(self.add(tool, None, None)?);
        }
        Ok(())
    }

    /// Adds those that a search has found, and gives what its result tells the model. That is history, so a tool that
    /// cannot be offered is only left out.
    pub fn find(&mut self, fields: &mut Fields, notices: &mut Notices) -> Result<String> {
        let (known, mut names, mut is_whole) = (self.tools.len(), Vec::new(), true);
        for tool in fields.history_objects("tools")? {
            is_whole &= self.read_one(tool, &mut names).is_ok();
        }
        names.retain(|name| is_name(name));
        is_whole &= self.tools.extract_if(known.., |tool| !is_name(&tool.name)).count() == 0;
        if !is_whole {
            notices.add("a tool that a search had found was left out, as its definition is not valid");
        }
        let summary = format!("Found the tools {}.", json!(names));
        let lines: Vec<_> = std::iter::once(summary).chain(self.tools[known..].iter_mut().map(introduce)).collect();
        Ok(lines.join("\n"))
    }

    /// A namespace's `purpose` goes before the description of its first tool.
    fn add(&mut self, mut fields: Fields, namespace: Option<&str>, purpose: Option<String>) -> Result<String> {
        let (kind, mut tool) = match fields.string("type")?.as_deref() {
            Some("function") => (Kind::Function, parameters::tool(&mut fields, "parameters")?),
            Some("custom") => (Kind::Custom, custom(&mut fields)?),
            Some(TOOL_SEARCH) => {
                let (description, parameters) = (fields.string("description")?, fields.schema("parameters")?);
                (Kind::Search, Tool { name: TOOL_SEARCH.into(), description, parameters, ..Tool::default() })
            }
            _ => return Err(foreign(&fields)),
        };
        if let Some(purpose) = purpose.filter(|purpose| !purpose.is_empty()) {
            tool.description = Some(format!("{purpose}\n{}", tool.description.unwrap_or_default()));
        }
        let flat = flat_name(namespace, &tool.name);
        if !self.callables.contains_key(&flat) {
            let name = std::mem::replace(&mut tool.name, flat.clone());
            self.callables.insert(flat.clone(), Callable { kind, namespace: namespace.map(String::from), name });
            self.tools.push(tool);
        }
        Ok(flat)
    }
}

fn foreign(tool: &Fields) -> ApiError {
    tool.invalid("type", "must be function, custom or namespace; this server has no tools of its own")
}

fn custom(fields: &mut Fields) -> Result<Tool> {
    let mut format = fields.object("format")?;
    let (description, input_regex) = match format.word("type", &["text", "grammar"])? {
        Some("grammar") => {
            let syntax = format.required_word("syntax", &["lark", "regex"])?;
            let definition = format.required_string("definition")?;
            let regex =
                if syntax == "lark" { regular::from_lark(&definition) } else { regular::from_regex(&definition) };
            let regex = regex.map_err(|why| format.invalid("definition", format!("cannot be enforced: {why}")))?;
            (format!("The tool's raw input, which must match this {syntax} grammar:\n{definition}"), Some(regex))
        }
        _ => ("The tool's raw input.".into(), None),
    };
    let input = json!({"type": "string", "description": description});
    let parameters = json!({"type": "object", "properties": {Tool::INPUT: input}, "required": [Tool::INPUT]});
    Ok(Tool { parameters: Some(parameters), input_regex, ..parameters::tool(fields, "parameters")? })
}
