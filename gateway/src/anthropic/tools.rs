//! The tools of an Anthropic request, which its messages may add to, reveal and withdraw.

use std::collections::HashMap;

use crate::chat::{Conversation, Tool, ToolChoice};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::parameters;

const TOOL_SEARCH: &str = "tool_search_tool_";

/// Tools that Anthropic would run, and that Claude Code lists beside its own without being asked to.
const LEFT_OUT: [&str; 3] = ["web_search_", "advisor_", TOOL_SEARCH];

#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    /// Whether the model sees a tool, by name. It sees those that are not listed.
    shown: HashMap<String, bool>,
    /// The client counts on the server to find its deferred tools, so the model must see them all.
    searched: bool,
    /// The complaint about the first tool that was left out.
    left_out: Option<ApiError>,
}

impl Toolbox {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let mut this = Self::default();
        for tool in fields.objects("tools")? {
            this.add(tool)?;
        }
        if this.searched {
            this.shown.clear();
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
            return Ok(());
        }
        let mut tool = parameters::tool(&mut fields, "input_schema")?;
        if let Some(examples) = fields.take("input_examples") {
            tool.description.get_or_insert_default().push_str(&format!("\nExamples of input: {examples}"));
        }
        self.show(tool.name.clone(), !fields.flag("defer_loading")?);
        self.tools.push(tool);
        Ok(())
    }

    pub fn show(&mut self, name: String, shown: bool) {
        self.shown.insert(name, shown);
    }

    pub fn change(&mut self, mut tool: Fields, adds: bool) -> Result<()> {
        match tool.required_word("type", &["tool_reference", "tool_definition"])? {
            "tool_reference" => self.show(tool.required_string("name")?, adds),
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
            self.show(name.clone(), true);
        }
        // Of two definitions with one name, the later counts.
        let visible = |tool: &Tool| self.shown.insert(tool.name.clone(), false) != Some(false);
        conversation.tools = self.tools.into_iter().rev().filter(visible).collect();
        conversation.tools.reverse();
        Ok(())
    }
}
