//! What a tool's schema says of its arguments, for the formats that write values without their types.
//!
//! References and unions are multiplied out into disjunctive normal form: a value must fit every part of one branch.

mod alternatives;
mod summary;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, HashSet};

use regex_automata::meta::Regex;
use serde_json::Value;

pub use self::alternatives::{Alternatives, RELATIONS, ValueSyntax};
use super::Tool;

/// Bounds the work on one call or one tool's grammar, in parts visited or copied.
const MAX_STEPS: usize = 200_000;
const MAX_ROOT_BRANCHES: usize = 256;
const MAX_PATTERNS: usize = 64;
const MAX_PATTERN_BYTES: usize = 2 << 20;

pub struct Schema<'a> {
    pub root: &'a Value,
    branches: OnceCell<Vec<Branch<'a>>>,
    steps: Cell<usize>,
    /// A reference, a pattern or a branch had to be left out.
    has_gaps: Cell<bool>,
    patterns: RefCell<HashMap<&'a str, Option<Regex>>>,
}

/// Schemas that all apply. Their own references and unions are among them already.
#[derive(Clone, Default)]
pub struct Branch<'a>(pub Vec<&'a Value>);

impl<'a> Branch<'a> {
    pub fn required(&self) -> Vec<&'a str> {
        distinct(self.0.iter().flat_map(|part| list(part, "required")).filter_map(Value::as_str))
    }

    /// Those that are described or required, in the schema's order.
    pub fn keys(&self) -> Vec<&'a str> {
        distinct(self.0.iter().flat_map(|part| members(part, "properties")).map(|(key, _)| key).chain(self.required()))
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.0.iter().any(|part| part.get(keyword).is_some())
    }
}

impl Default for Schema<'_> {
    fn default() -> Self {
        Self::new(&Value::Null)
    }
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self {
            root,
            branches: OnceCell::new(),
            steps: Cell::new(0),
            has_gaps: Cell::new(false),
            patterns: RefCell::default(),
        }
    }

    pub fn of(tool: &'a Tool) -> Self {
        tool.parameters.as_ref().map(Self::new).unwrap_or_default()
    }

    /// Whether all that was asked so far was answered in full: within the limits, and with every reference found.
    pub fn is_understood(&self) -> bool {
        self.steps.get() <= MAX_STEPS && !self.has_gaps.get()
    }

    /// The forms that the arguments may take.
    pub fn branches(&self) -> &[Branch<'a>] {
        self.branches.get_or_init(|| {
            let mut branches = self.expand(&[self.root]);
            branches.retain(|branch| branch.0.iter().all(|part| alternatives::has_type(part, "object")));
            if branches.len() > MAX_ROOT_BRANCHES {
                branches.truncate(MAX_ROOT_BRANCHES);
                self.has_gaps.set(true);
            }
            branches
        })
    }

    /// The schemas that all apply to a key's value. Empty if the branch says nothing of it.
    pub fn property(&self, branch: &Branch<'a>, key: &str) -> Vec<&'a Value> {
        let mut found = Vec::new();
        for part in &branch.0 {
            let before = found.len();
            found.extend(part["properties"].get(key));
            let patterns = members(part, "patternProperties");
            found.extend(patterns.filter(|(pattern, _)| self.matches(pattern, key)).map(|(_, schema)| schema));
            found.extend(part.get("additionalProperties").filter(|_| found.len() == before));
        }
        found
    }

    /// Whether the schema names the key, or has a pattern for it.
    pub fn describes(&self, key: &str) -> bool {
        self.branches().iter().flat_map(|branch| &branch.0).any(|part| {
            part["properties"].get(key).is_some()
                || list(part, "required").any(|name| name == key)
                || members(part, "patternProperties").any(|(pattern, _)| self.matches(pattern, key))
        })
    }

    pub fn alternatives(&self, property: &[&'a Value]) -> Alternatives<'a> {
        Alternatives(self.expand(property))
    }

    /// Past the limit on steps, a branch has only the parts that it was given or had reached.
    fn expand(&self, schemas: &[&'a Value]) -> Vec<Branch<'a>> {
        let mut done = Vec::new();
        let mut unfinished = vec![(Branch::default(), Vec::from_iter(schemas.iter().rev().copied()))];
        while let Some((mut branch, mut unread)) = unfinished.pop() {
            let Some(schema) = unread.pop_if(|_| self.spend(1 + branch.0.len() / 8)) else {
                branch.0.extend(unread);
                done.push(branch);
                continue;
            };
            // A reference back to a part adds nothing.
            if branch.0.iter().any(|&part| std::ptr::eq(part, schema)) {
                unfinished.push((branch, unread));
                continue;
            }
            branch.0.push(schema);
            unread.extend(list(schema, "allOf").rev().chain(self.target(schema)));
            let mut forks = vec![unread];
            for options in unions(schema) {
                if !self.spend(forks.len() * options.len() * (1 + (branch.0.len() + forks[0].len()) / 8)) {
                    break;
                }
                let fork =
                    |unread: &Vec<_>| options.iter().map(|option| [&unread[..], option].concat()).collect::<Vec<_>>();
                forks = forks.iter().flat_map(fork).collect();
            }
            unfinished.extend(forks.into_iter().rev().map(|unread| (branch.clone(), unread)));
        }
        done
    }

    /// What `$ref` points to: by a JSON pointer, or by the anchor or id of a definition.
    fn target(&self, schema: &Value) -> Option<&'a Value> {
        let reference = schema["$ref"].as_str()?;
        let fragment =
            reference.strip_prefix('#').map(|path| percent_encoding::percent_decode_str(path).decode_utf8_lossy());
        let target = fragment.as_ref().and_then(|path| self.root.pointer(path)).or_else(|| {
            let definitions = members(self.root, "$defs").chain(members(self.root, "definitions"));
            let mut definitions = definitions.map(|(_, schema)| schema).take_while(|_| self.spend(1));
            definitions
                .find(|it| it["$id"] == reference || fragment.as_ref().is_some_and(|name| it["$anchor"] == **name))
        });
        self.has_gaps.set(self.has_gaps.get() || target.is_none());
        target
    }

    fn matches(&self, pattern: &'a str, key: &str) -> bool {
        let mut patterns = self.patterns.borrow_mut();
        if patterns.len() < MAX_PATTERNS {
            let config = Regex::config().nfa_size_limit(Some(MAX_PATTERN_BYTES));
            patterns.entry(pattern).or_insert_with(|| Regex::builder().configure(config).build(pattern).ok());
        }
        let regex = patterns.get(pattern).and_then(Option::as_ref);
        self.has_gaps.set(self.has_gaps.get() || regex.is_none());
        regex.is_some_and(|regex| regex.is_match(key))
    }

    /// False once the limit on work is passed.
    pub fn spend(&self, steps: usize) -> bool {
        self.steps.set(self.steps.get().saturating_add(steps));
        self.steps.get() <= MAX_STEPS
    }
}

/// Each union of the schema's, as its options, each of which is some schemas. A condition counts as one of two.
fn unions(schema: &Value) -> impl Iterator<Item = Vec<Vec<&Value>>> {
    let plain = ["anyOf", "oneOf"].map(|keyword| list(schema, keyword).map(|option| vec![option]).collect());
    let side = |keywords: &[&str]| keywords.iter().filter_map(|keyword| schema.get(keyword)).collect();
    let condition = schema.get("if").map(|_| vec![side(&["then", "if"]), side(&["else"])]);
    plain.into_iter().chain(condition).filter(|options| !options.is_empty())
}

fn list<'a>(schema: &'a Value, keyword: &str) -> std::slice::Iter<'a, Value> {
    schema[keyword].as_array().map_or(&[][..], Vec::as_slice).iter()
}

pub fn members<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = (&'a str, &'a Value)> + use<'a> {
    schema[keyword].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

fn distinct<'a>(keys: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    keys.filter(|&key| seen.insert(key)).collect()
}
