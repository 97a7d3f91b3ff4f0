//! Maps a request's reasoning effort to the variables that a template understands.

use serde_json::{Map, Value};

use super::Conversation;
use super::template::ChatTemplate;
use crate::error::{ApiError, Result};

const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const NONE: usize = 0;
const HIGH: usize = 4;
const VARIABLE: &str = "reasoning_effort";
/// What Muse-Glimmer's template calls it.
const STRENGTH: &str = "reasoning_strength";
const MODE: &str = "thinking_mode";
/// Nemotron's switches, each with the highest level that it stands for.
const SWITCHES: [(&str, usize); 2] = [("low_effort", 2), ("medium_effort", 3)];

#[derive(Default)]
pub struct Efforts {
    /// The places in `LEVELS` of those that the template knows.
    levels: Vec<usize>,
    /// The one that takes a level.
    variable: &'static str,
    /// Those of `SWITCHES` that it has.
    switches: Vec<(&'static str, usize)>,
    /// It calls its switch `thinking`, where most have `enable_thinking`.
    reads_thinking: bool,
    /// Its switch is MiniMax-M3's.
    reads_mode: bool,
}

impl Efforts {
    pub fn detect(template: &ChatTemplate, messages: &[Value]) -> Self {
        let variable =
            if template.source().contains(STRENGTH) && !template.reads(VARIABLE) { STRENGTH } else { VARIABLE };
        let accepts =
            |level: &str| template.render(messages, &Map::from_iter([(variable.into(), level.into())])).is_ok();
        let quotes = |level: &str| ["'", "\""].iter().any(|q| template.source().contains(&format!("{q}{level}{q}")));
        let mut levels = Vec::new();
        if template.source().contains(variable) {
            // One that takes any word still knows only the usual three, and those that it names.
            let checks = !accepts("unheard of");
            let knows =
                |level| accepts(level) && (checks || matches!(level, "low" | "medium" | "high") || quotes(level));
            levels.extend((0..LEVELS.len()).filter(|&index| knows(LEVELS[index])));
        }
        let switches = SWITCHES.into_iter().filter(|(name, _)| template.source().contains(name)).collect();
        let reads_mode = template.reads(MODE) && quotes("disabled");
        Self { levels, variable, switches, reads_mode, reads_thinking: template.reads("thinking") }
    }

    /// Sets the variables, and says whether reasoning is wanted, if the client has said.
    pub fn apply(&self, conversation: &mut Conversation) -> Result<Option<bool>> {
        let place = |name: &str| LEVELS.iter().position(|&level| level == name);
        let unknown = || {
            ApiError::parameter(conversation.names.reasoning_effort, format!("must be one of {}", LEVELS.join(", ")))
        };
        let asked = conversation.reasoning_effort.as_deref().map(|name| place(name).ok_or_else(unknown)).transpose()?;
        let variables = &mut conversation.variables;
        let given = variables.get(VARIABLE).and_then(Value::as_str).and_then(place);
        let effort = given.or(asked);
        let switch = ["enable_thinking", "thinking"].iter().find_map(|name| variables.get(*name)?.as_bool());
        let thinking = switch.or(conversation.thinking).or(effort.map(|level| level != NONE));

        if let Some(thinking) = thinking {
            variables.entry("enable_thinking").or_insert(thinking.into());
            if self.reads_mode {
                variables.entry(MODE).or_insert(if thinking { "enabled" } else { "disabled" }.into());
            }
            if self.reads_thinking {
                variables.entry("thinking").or_insert(thinking.into());
            }
        }
        let level = match (thinking, effort) {
            (Some(false), _) => self.levels.first().copied(),
            (_, Some(level)) => self.nearest(level),
            // Where `none` is a level, the level is the switch.
            (Some(true), None) if self.levels.contains(&NONE) => self.nearest(HIGH),
            _ => None,
        };
        if let Some(level) = level.filter(|_| given.is_some() || !variables.contains_key(self.variable)) {
            variables.insert(self.variable.into(), LEVELS[level].into());
        }
        for &(name, _) in self.switches.iter().filter(|(_, most)| effort.is_some_and(|it| it != NONE && it <= *most)) {
            variables.entry(name).or_insert(true.into());
        }
        Ok(thinking)
    }

    /// Of two that are as near, the higher.
    fn nearest(&self, wanted: usize) -> Option<usize> {
        self.levels.iter().rev().copied().filter(|&level| level != NONE).min_by_key(|level| level.abs_diff(wanted))
    }
}
