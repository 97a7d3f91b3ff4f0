//! `--override-tensor`: the placements that people give to matrices by name.

use std::collections::BTreeSet;
use std::str::FromStr;

use regex::Regex;
use spillway_ir::{Error, Matrix, Op, Placement, Program, Result};

/// Names that a message gives before it only counts.
const NAMED: usize = 3;

/// `REGEX=PLACE`, or several with commas between. The first that matches a matrix places it.
#[derive(Debug, Clone, Default)]
pub struct Overrides(Vec<(Regex, Placement)>);

impl FromStr for Overrides {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (mut rules, mut rest) = (Vec::new(), text);
        // A pattern may hold commas, as in `\d{1,2}`, but no `=`.
        while !rest.is_empty() {
            let (pattern, tail) = rest.split_once('=').ok_or_else(|| format!("`{rest}` is not REGEX=PLACE"))?;
            let (place, tail) = tail.split_once(',').unwrap_or((tail, ""));
            if pattern.is_empty() {
                return Err(format!("`={place}` has no pattern"));
            }
            let regex = Regex::new(pattern).map_err(|error| {
                let why = error.to_string();
                format!("`{pattern}` is no regular expression ({})", why.lines().last().unwrap_or_default())
            })?;
            rules.push((regex, placement(place)?));
            rest = tail;
        }
        Ok(Self(rules))
    }
}

/// Ours, or the name of one of llama.cpp's buffers.
fn placement(place: &str) -> std::result::Result<Placement, String> {
    let lower = place.to_lowercase();
    let is_gpu = |name: &str| ["cuda", "rocm"].contains(&name.trim_end_matches(|it: char| it.is_ascii_digit()));
    match &*lower {
        "device" | "cuda0" | "rocm0" => Ok(Placement::Device),
        "pinned" | "cuda_host" | "rocm_host" => Ok(Placement::Pinned),
        "cpu" => Ok(Placement::Cpu),
        "mmap" | "cpu_mapped" => Ok(Placement::Mapped),
        name if is_gpu(name) => {
            Err(format!("a worker has one GPU, which --device picks: write `device` for `{place}`"))
        }
        _ => Err(format!("`{place}` is not device, pinned, cpu or mmap, nor CUDA0, CUDA_Host, ROCm_Host or CPU")),
    }
}

impl FromIterator<Self> for Overrides {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|rules| rules.0).collect())
    }
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives each matrix the placement of its first rule.
    pub(crate) fn apply(&self, program: &Program) -> Program {
        let mut program = program.clone();
        for matrix in program.ops.iter_mut().flat_map(Op::matrices_mut).flatten() {
            matrix.placement = self.first(matrix).map(|rule| self.0[rule].1);
        }
        program
    }

    /// Refuses a rule that matches nothing, and warns of one that earlier rules leave nothing to.
    pub(crate) fn check(&self, program: &Program) -> Result<Vec<String>> {
        let routed = program.moes().flat_map(|moe| &moe.experts).flat_map(|mlp| mlp.matrices());
        let all = Vec::from_iter(program.ops.iter().flat_map(Op::own_matrices).chain(routed));
        let mut warnings = Vec::new();
        for (rule, (pattern, placement)) in self.0.iter().enumerate() {
            let mut matched = all.iter().filter(|matrix| matches(pattern, matrix)).peekable();
            if matched.peek().is_none() {
                let samples = [0, 1, all.len() - 1].map(|at| all[at.min(all.len() - 1)]);
                let samples = samples.map(|it| format!("{} ({})", name(it), it.names.last().map_or("", |it| it)));
                return Err(Error::unavailable(
                    format!("--override-tensor `{pattern}` matches no matrix of this model"),
                    format!("match names such as {}; norms and biases cannot be placed", samples.join(", ")),
                ));
            }
            if !matched.any(|matrix| self.first(matrix) == Some(rule)) {
                let place = placement.name();
                warnings.push(format!("--override-tensor `{pattern}={place}` has no effect: earlier ones match first"));
            }
        }
        Ok(warnings)
    }

    fn first(&self, matrix: &Matrix) -> Option<usize> {
        self.0.iter().position(|(pattern, _)| matches(pattern, matrix))
    }
}

fn matches(pattern: &Regex, matrix: &Matrix) -> bool {
    matrix.names.iter().any(|name| pattern.is_match(name))
}

fn name(matrix: &Matrix) -> &str {
    matrix.names.first().map_or("a matrix", |name| name)
}

/// Matrices by their names in the file, for a message.
#[derive(Default)]
pub(super) struct Names(BTreeSet<String>);

impl Names {
    pub fn add(&mut self, matrix: &Matrix) {
        self.0.insert(name(matrix).to_owned());
    }

    /// `None` if there are none.
    pub fn after(&self, sentence: &str) -> Option<String> {
        let named = Vec::from_iter(self.0.iter().take(NAMED).map(String::as_str)).join(", ");
        let more = self.0.len().checked_sub(NAMED + 1).map(|more| format!(" and {} more", more + 1));
        (!self.0.is_empty()).then(|| format!("{sentence}: {named}{}", more.unwrap_or_default()))
    }
}

/// Makes the placements that [`Overrides::apply`] gave ones that the device can honour, and says what that changed.
pub(super) fn normalize(program: &mut Program, on_gpu: bool) -> Vec<String> {
    let [mut idle, mut repacked, mut dragged, mut regrouped, mut tied]: [Names; 5] = Default::default();
    let tables = Vec::from_iter(program.ops.iter().filter_map(Op::table).cloned());
    for op in &mut program.ops {
        let (on_cpu, reads_rows) = (on_gpu && op.needs_cpu(), matches!(op, Op::Ngram(_)));
        if let Op::Sample(op) = op
            && on_gpu
            && op.head.placement.is_some_and(|placement| placement != Placement::Device)
            && tables.contains(&op.head)
        {
            tied.add(&op.head);
        }
        let [mut own, mut routed] = op.matrices_mut();
        for matrix in
            own.iter_mut().filter(|it| it.placement == Some(Placement::Mapped) && it.data.is_derived() && !reads_rows)
        {
            repacked.add(matrix);
            matrix.placement = Some(Placement::Cpu);
        }
        for matrix in own.iter_mut().chain(&mut routed) {
            if on_cpu && !matrix.placement.is_some_and(Placement::needs_cpu) {
                dragged.add(matrix);
                matrix.placement = Some(Placement::Cpu);
            } else if !on_gpu && matches!(matrix.placement, Some(Placement::Device | Placement::Pinned)) {
                idle.add(matrix);
                matrix.placement = Some(Placement::Cpu);
            }
        }
        // Of two placements in a layer, the one that takes less memory wins.
        let placements = || routed.iter().filter_map(|matrix| matrix.placement);
        let placement = [Placement::Mapped, Placement::Cpu, Placement::Pinned, Placement::Device]
            .into_iter()
            .find(|&it| placements().any(|h| h == it));
        for matrix in routed.into_iter().filter(|matrix| matrix.placement != placement) {
            regrouped.add(matrix);
            matrix.placement = placement;
        }
    }
    let warnings = [
        idle.after("the CPU device has no device or pinned memory, so these are in ordinary memory"),
        repacked.after("these are repacked as they load, so they are in memory instead of mapped"),
        dragged.after("these are on the CPU too, as their op has a matrix that is"),
        regrouped.after("a layer's routed experts lie together, so these follow the others"),
        tied.after("this embedding is also the output head, which reads all of it for every token"),
    ];
    warnings.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> std::result::Result<Vec<(String, Placement)>, String> {
        Ok(text.parse::<Overrides>()?.0.into_iter().map(|(regex, placement)| (regex.to_string(), placement)).collect())
    }

    #[test]
    fn rules_part_at_commas_after_a_place_and_take_llama_cpps_names() {
        let found = parsed(r"blk\.\d{1,2}\.ffn=CPU,a=CUDA_Host,b=ROCm_Host,c=CUDA0,d=mmap,").unwrap();
        let placements = [Placement::Cpu, Placement::Pinned, Placement::Pinned, Placement::Device, Placement::Mapped];
        assert_eq!(
            found,
            Vec::from_iter([r"blk\.\d{1,2}\.ffn", "a", "b", "c", "d"].map(String::from).into_iter().zip(placements))
        );
        let mistakes = [
            ("exps", "not REGEX=PLACE"),
            ("=cpu", "no pattern"),
            ("(=cpu", "unclosed group"),
            ("a=ram", "not device, pinned, cpu or mmap"),
            ("a=CUDA1", "one GPU"),
        ];
        for (text, words) in mistakes {
            assert!(parsed(text).unwrap_err().contains(words), "{text}: {:?}", parsed(text));
        }
    }
}
