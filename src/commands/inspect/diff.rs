//! `spillway inspect A --diff B`: how the tensors of two checkpoints differ in name, shape and type.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use anyhow::{Error, Result, anyhow, ensure};
use serde::Serialize;
use spillway_checkpoint::{Listed, Listing, Weight};
use spillway_convert::{CanonicalModel, verify};
use spillway_hub::lookup;
use spillway_worker::size;
use tempfile::TempDir;

use crate::{
    args,
    commands::convert,
    common::report::{columns, say},
};

type Tensors = BTreeMap<String, Listed>;

#[derive(Serialize)]
struct Report {
    a: Totals,
    b: Totals,
    names: Names,
    same: bool,
    /// How many tensors are alike in both.
    matching: usize,
    differences: Vec<Difference>,
    verification: Option<verify::Report>,
}

/// Which names the tensors are compared by.
#[derive(Serialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Names {
    /// Between files of one kind.
    Stored,
    Canonical,
}

#[derive(Serialize)]
struct Totals {
    model: String,
    tensors: usize,
    bytes: u64,
}

/// A side that lacks the tensor is `None`.
#[derive(Serialize)]
struct Difference {
    name: String,
    a: Option<Listed>,
    b: Option<Listed>,
}

struct Side {
    given: String,
    path: PathBuf,
    /// Holds the headers of a model that is on the hub.
    headers: Option<TempDir>,
}

impl Side {
    /// A path need not be a whole model: a weights file alone will do.
    async fn find(given: &OsStr) -> Result<Self> {
        let (path, headers) = match Path::new(given).exists() {
            true => (given.into(), None),
            false => lookup::on_disk_or_headers(given).await.map(|(model, headers)| (model.path, headers))?,
        };
        Ok(Self { given: given.to_string_lossy().into(), path, headers })
    }

    fn blame(&self, error: impl ToString) -> Error {
        lookup::name_error(&self.given, self.headers.as_ref(), error.to_string())
    }

    fn listing(&self) -> Result<Option<Listing>> {
        Listing::read(&self.path).map_err(|error| self.blame(error))
    }

    fn open(&self) -> Result<CanonicalModel> {
        CanonicalModel::open(&self.path).map_err(|error| self.blame(error))
    }

    fn canonical(&self) -> Result<Tensors> {
        let entry = |Weight { name, shape, matrix, stored, .. }| {
            let bytes = stored.row_bytes(matrix.rows * matrix.cols) as u64;
            (name, Listed { r#type: stored.name().into(), shape, bytes })
        };
        Ok(self.open()?.weights.into_iter().map(entry).collect())
    }

    fn totals(&self, tensors: &Tensors) -> Totals {
        Totals { model: self.given.clone(), tensors: tensors.len(), bytes: tensors.values().map(|it| it.bytes).sum() }
    }
}

/// Differences are no failure, but a failed verification is.
pub async fn run(args: &args::Inspect, other: &OsStr) -> Result<()> {
    let (a, b) = (Side::find(&args.model).await?, Side::find(other).await?);
    let (names, ours, theirs) = match a.listing()?.zip(b.listing()?) {
        Some((ours, theirs)) if ours.container == theirs.container => (Names::Stored, ours.tensors, theirs.tensors),
        _ => (Names::Canonical, a.canonical()?, b.canonical()?),
    };
    let all = ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name)));
    let pairs =
        all.map(|name| Difference { name: name.clone(), a: ours.get(name).cloned(), b: theirs.get(name).cloned() });
    let (matching, differences): (Vec<_>, Vec<_>) = pairs.partition(|pair| pair.a == pair.b);
    let report = Report {
        a: a.totals(&ours),
        b: b.totals(&theirs),
        names,
        same: differences.is_empty(),
        matching: matching.len(),
        differences,
        verification: args.verify.then(|| verification(&a, &b)).transpose()?,
    };
    say(&if args.json { serde_json::to_string_pretty(&report)? } else { text(&report) });
    let failed = report.verification.filter(|verification| !verification.passed);
    failed.map_or(Ok(()), |it| Err(anyhow!("{} failed verification: {}", b.given, it.faults.join("; "))))
}

fn verification(a: &Side, b: &Side) -> Result<verify::Report> {
    for side in [a, b] {
        ensure!(side.headers.is_none(), "--verify reads every weight, but {} is not on this machine", side.given);
    }
    let (source, output) = (a.open()?, b.open()?);
    // Publishers often leave the draft head out, or give it a file of its own.
    let dropped = !output.has_draft_head() && output.draft_head_error.is_none();
    let head = source.weights.iter().map(|weight| weight.name.as_str()).filter(|name| name.starts_with("mtp."));
    Ok(verify::compare(&source, &output, &Vec::from_iter(head.filter(|_| dropped)), &convert::Meter::new())?)
}

fn text(Report { a, b, names, matching, differences, verification, .. }: &Report) -> String {
    let totals = |letter: &str, it: &Totals| {
        [
            letter.into(),
            it.model.clone(),
            format!("{} tensors", it.tensors),
            format!("{} bytes", it.bytes),
            size(it.bytes),
        ]
    };
    let mut parts = vec![columns([totals("A", a), totals("B", b)], &[2, 3, 4])];
    let count = |wanted: fn(&Difference) -> bool| differences.iter().filter(|it| wanted(it)).count();
    let [only_a, only_b] = [count(|it| it.b.is_none()), count(|it| it.a.is_none())];
    parts.push(match differences.len() - only_a - only_b {
        _ if differences.is_empty() => format!("All {matching} tensors have the same name, shape and type."),
        changed => format!(
            "{matching} tensors match, {changed} differ in shape or type, {only_a} are only in A and {only_b} only in B."
        ),
    });
    if *names == Names::Canonical {
        parts.push("Tensors go by their canonical names, as the loader reads them.".into());
    }
    if !differences.is_empty() {
        parts.push(table(differences));
    }
    parts.extend(verification.iter().map(verify::Report::to_string));
    parts.join("\n\n")
}

/// Tensors that differ in the same way in several layers or experts share a line.
fn table(differences: &[Difference]) -> String {
    let cell =
        |side: &Option<Listed>| side.as_ref().map_or("absent".into(), |it| format!("{} {:?}", it.r#type, it.shape));
    let mut groups: BTreeMap<[String; 3], Vec<&str>> = BTreeMap::new();
    for Difference { name, a, b } in differences {
        let parts = name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        groups.entry([parts.collect::<Vec<_>>().join("."), cell(a), cell(b)]).or_default().push(name);
    }
    let rows = groups.into_iter().map(|([pattern, a, b], names)| match names[..] {
        [name] => [name.into(), "1".into(), a, b],
        _ => [pattern, names.len().to_string(), a, b],
    });
    columns([["tensor", "count", "A", "B"].map(String::from)].into_iter().chain(rows), &[1])
}
