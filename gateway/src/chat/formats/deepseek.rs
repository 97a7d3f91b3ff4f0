//! DeepSeek-V3.1: `<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>` for each call of a section. V3 and R1 have
//! `function` before the separator, and after it the name and the arguments in a Markdown fence.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::sections::{Section, SectionScanner};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness, literal};

const OPENER: &str = "<｜tool▁calls▁begin｜>";
const CLOSER: &str = "<｜tool▁calls▁end｜>";
const CALL: &str = "<｜tool▁call▁begin｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const FENCE: &str = "```json";
const KIND: &str = "function";

const SYNTAX: Syntax = Syntax {
    names: &["deepseek_v31", "deepseekv31"],
    signs: &[OPENER, SEPARATOR],
    openers: &[OPENER],
    closer: Some(CLOSER),
    inner_markers: &[CALL, SEPARATOR, CALL_END],
    body_openers: &[CALL],
    ..Syntax::DEFAULT
};
const SECTION: Section = Section {
    opener: OPENER,
    closer: CLOSER,
    call: CALL,
    call_end: CALL_END,
    after_arguments: "",
    between: "",
    head: |call| call.split_once(SEPARATOR),
};

pub static V3: DeepSeek = DeepSeek {
    syntax: &Syntax { names: &["deepseek_v3", "deepseekv3"], signs: &[OPENER, SEPARATOR, FENCE], ..SYNTAX },
    section: Section { after_arguments: "\n```", between: "\n", head: fenced_head, ..SECTION },
    is_fenced: true,
};
pub static V3_1: DeepSeek = DeepSeek { syntax: &SYNTAX, section: SECTION, is_fenced: false };

fn fenced_head(call: &str) -> Option<(&str, &str)> {
    let (name, rest) = call.trim_start().strip_prefix(KIND)?.trim_start().strip_prefix(SEPARATOR)?.split_once('\n')?;
    Some((name, rest.trim_start().strip_prefix(FENCE).unwrap_or(rest)))
}

pub struct DeepSeek {
    syntax: &'static Syntax,
    section: Section,
    is_fenced: bool,
}

impl DeepSeek {
    /// What stands before the separator, and between that and the arguments.
    fn head(&self, name: &str) -> [String; 2] {
        if self.is_fenced { [KIND.into(), format!("{name}\n{FENCE}\n")] } else { [name.into(), String::new()] }
    }
}

impl Format for DeepSeek {
    fn syntax(&self) -> &'static Syntax {
        self.syntax
    }

    fn can_begin(&self, head: &str, _: bool, _: &[Tool]) -> Option<bool> {
        self.section.can_begin(head)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(SectionScanner::default())
    }

    fn parse<'a>(&self, call: CallText<'a>, _: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        self.section.parse(call)
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let head = self.head(&tool.name).map(|part| literal(&part)).join(&format!(" {} ", rules.marker(SEPARATOR)));
        self.section.grammar(rules, &head, tool, strictness)
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        self.section.calls_grammar(rules, call, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        self.section.write(functions, trust, |_, name| self.head(name).join(&trust(SEPARATOR)))
    }
}
