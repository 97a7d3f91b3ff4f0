//! The tools of an Anthropic request, which its messages may add to, reveal and withdraw.

use std::collections::HashMap;

use crate::api::common::fields::Fields;
use crate::api::common::messages::introduce;
use crate::api::common::parameters;
use crate::chat::{Conversation, Tool, ToolChoice};
use crate::error::{ApiError, Result};

const TOOL_SEARCH: &str = "tool_search_tool_";

/// Tools that Anthropic would run, and that Claude Code lists beside its own without being asked to.
const LEFT_OUT: [&str; 3] = ["web_search_", "advisor_", TOOL_SEARCH];

#[derive(Default)]
pub struct ToolSet {
    /// Each with whether the model may call it.
    tools: Vec<(Tool, bool)>,
    /// Places in `tools`, by name.
    places: HashMap<String, usize>,
    /// The client counts on the server to find its deferred tools, so the model must see them all.
    searched: bool,
    /// The complaint about the first tool that was left out.
    left_out: Option<ApiError>,
    /// The types of those that the model is left without.
    omitted: Vec<String>,
}

impl ToolSet {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let mut this = Self::default();
        for tool in fields.objects("tools")? {
            this.add(tool)?;
        }
        if this.searched {
            this.tools.iter_mut().for_each(|(_, shown)| *shown = true);
        }
        match this.left_out.take() {
            Some(error) if this.tools.is_empty() => Err(error),
            _ => Ok(this),
        }
    }

    fn add(&mut self, mut fields: Fields) -> Result<()> {
        if let Some(kind) = fields.string("type")?.filter(|kind| kind != "custom") {
            let error = fields.invalid("type", "must be custom; this server has no tools of its own");
            if !LEFT_OUT.iter().any(|family| kind.starts_with(family)) {
                return Err(error);
            }
            self.searched |= kind.starts_with(TOOL_SEARCH);
            self.left_out.get_or_insert(error);
            if !kind.starts_with(TOOL_SEARCH) {
                self.omitted.push(kind);
            }
            return Ok(());
        }
        let mut tool = parameters::tool(&mut fields, "input_schema")?;
        if let Some(examples) = fields.take("input_examples") {
            tool.description.get_or_insert_default().push_str(&format!("\nExamples of input: {examples}"));
        }
        // Of two definitions with one name, the later counts.
        self.show(&tool.name, false);
        self.places.insert(tool.name.clone(), self.tools.len());
        self.tools.push((tool, !fields.flag("defer_loading")?));
        Ok(())
    }

    fn entry(&mut self, name: &str) -> Option<&mut (Tool, bool)> {
        self.tools.get_mut(*self.places.get(name)?)
    }

    fn show(&mut self, name: &str, wanted: bool) {
        if let Some((_, shown)) = self.entry(name) {
            *shown = wanted;
        }
    }

    /// Takes note that a search has found a tool, and gives what its result tells the model.
    pub fn find(&mut self, name: &str) -> String {
        match self.entry(name) {
            Some((tool, shown @ false)) if !tool.found => {
                *shown = true;
                introduce(tool)
            }
            _ => format!("Found the tool {name}."),
        }
    }

    pub fn change(&mut self, mut tool: Fields, adds: bool) -> Result<()> {
        match tool.required_word("type", &["tool_reference", "tool_definition"])? {
            "tool_reference" => self.show(&tool.required_string("name")?, adds),
            _ => self.add(tool.object("definition")?)?,
        }
        Ok(())
    }

    /// Gives the conversation its tools and the choice among them.
    pub fn offer(mut self, fields: &mut Fields, conversation: &mut Conversation) -> Result<()> {
        if fields.peek("tool_choice").is_some() {
            let mut choice = fields.object("tool_choice")?;
            conversation.tool_choice = match choice.required_word("type", &["auto", "any", "tool", "none"])? {
                "auto" => ToolChoice::Auto,
                "any" => ToolChoice::Required,
                "none" => ToolChoice::None,
                _ => ToolChoice::Named(choice.required_string("name")?),
            };
            conversation.parallel_tool_calls = choice.boolean("disable_parallel_tool_use")?.map(|single| !single);
        }
        if let ToolChoice::Named(name) = &conversation.tool_choice {
            self.show(name, true);
        }
        for kind in &self.omitted {
            conversation.notices.omit_tool(kind);
        }
        conversation.tools = self.tools.into_iter().filter_map(|(tool, shown)| shown.then_some(tool)).collect();
        Ok(())
    }
}
