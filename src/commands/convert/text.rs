//! A conversion's plan and its outcome, for people.

use std::collections::HashMap;

use bytesize::ByteSize;

use super::Report;
use crate::common::report::{columns, printable};

/// Tensors that differ only in their layer share a line.
pub fn plan(report: &Report<'_>) -> String {
    let plan = report.plan;
    let tensors = plan.tensors.iter().map(|tensor| {
        let shape = Vec::from_iter(tensor.shape.iter().map(usize::to_string)).join(" × ");
        let [from, to] = [tensor.from, tensor.to].map(|format| format.name().to_owned());
        (&tensor.name, [shape, from, to, tensor.reason.clone().unwrap_or_default()])
    });
    let omitted = plan.omitted.iter().map(|it| (&it.name, ["", "", "left out", &it.reason].map(String::from)));
    let (mut lines, mut places) = (Vec::new(), HashMap::new());
    for (name, cells) in tensors.chain(omitted) {
        let place = *places.entry((numberless(name), cells.clone())).or_insert(lines.len());
        if place == lines.len() {
            lines.push((name.clone(), 0, cells));
        } else {
            lines[place].0 = numberless(name);
        }
        lines[place].1 += 1;
    }
    let rows =
        lines.into_iter().map(|(name, count, [shape, from, to, why])| [name, count.to_string(), shape, from, to, why]);
    let heading = ["tensor", "count", "shape", "from", "to", "why"].map(String::from);
    let mut text = vec![
        format!("{} ({}) as {}", printable(report.model), plan.architecture, plan.format),
        columns([heading].into_iter().chain(rows), &[1, 2]),
        format!("{} in all", ByteSize(plan.bytes)),
        columns(plan.files.iter().map(|file| [file.name.clone(), ByteSize(file.bytes).to_string()]), &[1]),
    ];
    text.extend(plan.notes.iter().map(|note| format!("note: {}", printable(note))));
    text.join("\n")
}

fn numberless(name: &str) -> String {
    Vec::from_iter(name.split('.').map(|part| if part.parse::<u32>().is_ok() { "N" } else { part })).join(".")
}

pub fn outcome(report: &Report<'_>) -> String {
    match (&report.outcome, &report.out) {
        (Some(outcome), Some(out)) => {
            let verdict = outcome.verification.as_ref().map_or("Not verified".into(), ToString::to_string);
            format!("{verdict}\nwrote {}", printable(out))
        }
        _ => "this was a dry run, so nothing was written".into(),
    }
}
