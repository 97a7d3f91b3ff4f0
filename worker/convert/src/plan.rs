//! Which type each tensor gets, and why.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::str::FromStr;

use regex::Regex;
use serde::{Serialize, Serializer};
use spillway_checkpoint::{MinPrecision, Weight};
use spillway_ir::Format;

use crate::{Error, Options, Result};

/// One `--tensor-type REGEX=TYPE`.
#[derive(Debug, Clone)]
pub struct Rule {
    pattern: Regex,
    pub format: Format,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (pattern, name) = text.rsplit_once('=').ok_or("write it as REGEX=TYPE, such as 'attn_v=q8_0'")?;
        let format = Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name.trim()));
        let format = *format.ok_or_else(|| format!("{name:?} is not a tensor type, such as bf16, q8_0 or q4_k"))?;
        Ok(Self { pattern: Regex::new(pattern).map_err(|error| error.to_string())?, format })
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--tensor-type '{}={}'", self.pattern, self.format.name())
    }
}

/// What settled a tensor's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// `--format`.
    Format,
    /// What the engines that load the format need.
    Target,
    Rule,
    Floor,
    BelowFloor,
    /// No block of the wanted type fits its rows.
    Fallback,
}

#[derive(Debug, Clone, Serialize)]
pub struct Decision {
    /// As in the output.
    pub name: String,
    /// The weights that it holds.
    #[serde(skip)]
    pub canonical: Vec<String>,
    pub shape: Vec<usize>,
    #[serde(serialize_with = "by_name")]
    pub from: Format,
    #[serde(serialize_with = "by_name")]
    pub to: Format,
    pub cause: Cause,
    pub reason: Option<String>,
}

fn by_name<S: Serializer>(format: &Format, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_str(format.name())
}

#[derive(Debug, Clone, Serialize)]
pub struct Omission {
    /// The canonical one.
    pub name: String,
    pub reason: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct PlannedFile {
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Plan {
    pub architecture: String,
    pub format: String,
    pub tensors: Vec<Decision>,
    pub omitted: Vec<Omission>,
    pub notes: Vec<String>,
    pub files: Vec<PlannedFile>,
    /// Of all files.
    pub bytes: u64,
}

/// A tensor of the output, and what its target would like it to be.
pub struct TypeRequest<'a> {
    pub name: &'a str,
    /// One, or several of a kind.
    pub weights: &'a [&'a Weight],
    /// The last size is that of the rows that blocks must fit.
    pub shape: &'a [usize],
    pub wanted: Format,
    /// Why that is not the format's own type.
    pub why: Option<&'a str>,
    /// The types that the target can store it in, with the preferred one first among those of a width.
    pub allowed: &'a [Format],
}

pub struct Planner<'a> {
    /// The type that `--format` stands for.
    pub format: Format,
    pub options: &'a Options,
    plan: Plan,
    /// For each rule, the closest that it came to applying.
    fits: Vec<RuleOutcome>,
}

/// How a rule fared with a tensor, from the furthest from applying to the closest. Each holds what to tell the user.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum RuleOutcome {
    Unmatched,
    /// The tensor is not converted at all.
    Passed(Reverse<String>),
    /// An earlier rule matches it too.
    Shadowed(Reverse<String>),
    /// The format has no such type for it. With how many it has, so that a matrix speaks for the rule before a norm.
    Unstorable(usize, Reverse<String>),
    Held(Reverse<String>),
    /// The tensor took the rule's type, or one that stands in for it.
    Applied,
}

impl RuleOutcome {
    fn of(rule: &Rule, request: &TypeRequest<'_>, to: Format, cause: Cause, reason: &str) -> Self {
        let (name, asked) = (request.name, rule.format.name());
        if to == rule.format || cause == Cause::Fallback {
            Self::Applied
        } else if request.allowed.contains(&rule.format) {
            let remedy = if cause == Cause::Floor { "; going below it takes --allow-below-floor" } else { "" };
            Self::Held(Reverse(format!("{name} ({reason}){remedy}")))
        } else {
            let types = Vec::from_iter(BTreeSet::from_iter(request.allowed.iter().map(|format| format.name())));
            let why = format!("{name}: the format cannot store it as {asked}, only as {}", types.join(", "));
            Self::Unstorable(types.len(), Reverse(why))
        }
    }
}

impl<'a> Planner<'a> {
    pub fn new(format: Format, options: &'a Options) -> Self {
        Self { format, options, plan: Plan::default(), fits: vec![RuleOutcome::Unmatched; options.rules.len()] }
    }

    /// Settles a tensor's type: the first rule that matches or else the type that the target requests, held at its floor, and widened
    /// until its blocks fit.
    pub fn choose(&mut self, request: TypeRequest<'_>) -> Result<Format> {
        let first = request.weights[0];
        let names = [request.name].into_iter().chain(request.weights.iter().flat_map(|weight| names(weight)));
        let rule = self.options.rules.iter().find(|rule| names.clone().any(|name| rule.pattern.is_match(name)));
        let (to, cause, reason) = self.resolve(&request, rule)?;
        if let Some(rule) = rule {
            self.record(names, |other| match std::ptr::eq(other, rule) {
                true => RuleOutcome::of(rule, &request, to, cause, reason.as_deref().unwrap_or_default()),
                false => RuleOutcome::Shadowed(Reverse(format!("{}, since {rule} comes first", request.name))),
            });
        }
        let canonical = request.weights.iter().map(|weight| weight.name.clone()).collect();
        let (name, shape) = (request.name.into(), request.shape.into());
        self.plan.tensors.push(Decision { name, canonical, shape, from: first.stored, to, cause, reason });
        Ok(to)
    }

    /// Notes how each rule fared that matches one of a tensor's names.
    fn record<'n>(&mut self, names: impl Iterator<Item = &'n str> + Clone, fit: impl Fn(&Rule) -> RuleOutcome) {
        for (rule, best) in self.options.rules.iter().zip(&mut self.fits) {
            if *best != RuleOutcome::Applied && names.clone().any(|name| rule.pattern.is_match(name)) {
                *best = fit(rule).max(best.clone());
            }
        }
    }

    fn resolve(&self, request: &TypeRequest<'_>, rule: Option<&Rule>) -> Result<(Format, Cause, Option<String>)> {
        let (floor, cols) = (MinPrecision::of(&request.weights[0].name), request.shape.last().copied().unwrap_or(1));
        let broken = |format| floor.filter(|floor| !floor.allows(format));
        let asked = rule.map_or(self.format, |rule| rule.format);
        let waived = rule.is_some() && self.options.allow_below_floor;
        let usable = |format: Format| {
            request.allowed.contains(&format)
                && cols.is_multiple_of(format.block_cols())
                && (waived || request.allowed.len() == 1 || broken(format).is_none())
        };
        let smallest = |above: usize| {
            let wider = request.allowed.iter().copied().filter(|&format| usable(format) && bits(format) > above);
            wider.min_by_key(|&format| bits(format))
        };
        let wanted = if rule.is_some() && request.allowed.contains(&asked) && (waived || broken(asked).is_none()) {
            asked
        } else {
            request.wanted
        };
        let to = [Some(wanted), fallback_type(wanted)].into_iter().flatten().find(|&format| usable(format));
        let to = to.or_else(|| smallest(bits(wanted))).or_else(|| smallest(0)).ok_or_else(|| {
            Error::new(format_args!("the format has no type for {}, whose rows have {cols} values", request.name))
        })?;
        let (cause, reason) = match (broken(to), broken(asked).filter(|_| !waived)) {
            (Some(floor), _) if waived && request.allowed.len() > 1 => {
                (Cause::BelowFloor, format!("below its floor, by --allow-below-floor; it should stay {floor}"))
            }
            (Some(floor), _) => (Cause::Target, format!("the format fixes its type; elsewhere it stays {floor}")),
            (None, Some(floor)) => (Cause::Floor, format!("floor: it stays {floor}")),
            _ if to != wanted && !cols.is_multiple_of(wanted.block_cols()) => {
                let (name, block) = (wanted.name(), wanted.block_cols());
                (Cause::Fallback, format!("fallback: {name}'s blocks of {block} do not fit rows of {cols}"))
            }
            _ => match rule {
                Some(rule) if to == asked => (Cause::Rule, rule.to_string()),
                None if to == asked => return Ok((to, Cause::Format, None)),
                _ => {
                    let why = request.why.filter(|_| rule.is_none()).map(String::from);
                    (Cause::Target, why.unwrap_or_else(|| format!("the format cannot store it as {}", asked.name())))
                }
            },
        };
        Ok((to, cause, Some(reason)))
    }

    /// Corrects the last tensor's shape, for a target in which that depends on the type.
    pub fn reshape(&mut self, shape: Vec<usize>) {
        if let Some(last) = self.plan.tensors.last_mut() {
            last.shape = shape;
        }
    }

    /// Records that the output does without a weight.
    pub fn omit(&mut self, weight: &Weight, why: &str) {
        self.record(names(weight), |_| RuleOutcome::Passed(Reverse(format!("{}: {why}", weight.name))));
        self.plan.omitted.push(Omission { name: weight.name.clone(), reason: why.into() });
    }

    /// Records a tensor that the plan does not list, so that a rule for it is refused with the reason.
    pub fn skip(&mut self, name: &str, why: &str) {
        self.record([name].into_iter(), |_| RuleOutcome::Passed(Reverse(format!("{name}: {why}"))));
    }

    /// Adds a line that is shown with the plan.
    pub fn note(&mut self, text: impl ToString) {
        self.plan.notes.push(text.to_string());
    }

    /// Refuses a rule that came to nothing, as it would after a slip of the keyboard.
    pub fn finish(self) -> Result<Plan> {
        for (rule, fit) in self.options.rules.iter().zip(self.fits) {
            let why = match fit {
                RuleOutcome::Applied => continue,
                RuleOutcome::Unmatched => "matches no tensor; a --dry-run without it lists their names".into(),
                RuleOutcome::Passed(why)
                | RuleOutcome::Shadowed(why)
                | RuleOutcome::Unstorable(_, why)
                | RuleOutcome::Held(why) => {
                    format!("cannot apply to {}", why.0)
                }
            };
            return Err(Error::new(format_args!("{rule} {why}")));
        }
        Ok(self.plan)
    }
}

/// The canonical one, and those in the source's files.
fn names(weight: &Weight) -> impl Iterator<Item = &str> + Clone {
    [&weight.name].into_iter().chain(weight.matrix.names.iter()).map(String::as_str)
}

/// The bits that 256 values take.
fn bits(format: Format) -> usize {
    format.row_bytes(256) * 8
}

/// For a type with long blocks, the one with short blocks that is at least as precise.
fn fallback_type(format: Format) -> Option<Format> {
    match format {
        Format::Q2K | Format::Q3K => Some(Format::Q4_0),
        Format::Iq4Xs => Some(Format::Iq4Nl),
        Format::Q4K => Some(Format::Q5_0),
        Format::Q5K => Some(Format::Q5_1),
        Format::Q6K => Some(Format::Q8_0),
        _ => None,
    }
}
