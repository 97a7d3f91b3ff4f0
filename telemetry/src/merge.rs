//! Joins the metrics of several processes. Prometheus wants each family once, with its samples together.

use std::{collections::BTreeMap, fmt};

#[derive(Default)]
pub struct Merged(BTreeMap<String, Family>);

#[derive(Default)]
struct Family {
    comments: Vec<String>,
    samples: Vec<String>,
}

impl Merged {
    /// Adds what a process rendered, with a `worker` label on each sample if one is given.
    pub fn add(&mut self, text: &str, worker: Option<&str>) {
        let mut name = "";
        for line in text.lines().filter(|line| !line.is_empty()) {
            let described = line.strip_prefix("# ").and_then(|comment| comment.split(' ').nth(1));
            name = described.unwrap_or(name);
            let family = self.0.entry(name.into()).or_default();
            if described.is_none() {
                family.samples.push(worker.map_or_else(|| line.into(), |worker| labelled(line, worker)));
            } else if !family.comments.iter().any(|comment| comment == line) {
                family.comments.push(line.into());
            }
        }
    }
}

fn labelled(sample: &str, worker: &str) -> String {
    let (name, rest) = sample.split_at(sample.find(['{', ' ']).unwrap_or(sample.len()));
    match rest.strip_prefix('{') {
        Some(labels) => format!("{name}{{worker=\"{worker}\",{labels}"),
        None => format!("{name}{{worker=\"{worker}\"}}{rest}"),
    }
}

impl fmt::Display for Merged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.0.values().flat_map(|family| family.comments.iter().chain(&family.samples));
        lines.try_for_each(|line| writeln!(formatter, "{line}"))
    }
}
