//! Every row of every tensor against its source.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use spillway_checkpoint::{VisionTensor, Weight};
use spillway_ir::Matrix;

use super::Report;
use crate::canonical::{CanonicalModel, EMBEDDING, LM_HEAD, MTP_PREFIX};
use crate::output::parallel;
use crate::{Progress, Result, encode, views};

const JOB_VALUES: usize = 1 << 18;
/// Scales have a least step, so tiny values are held only to this much, and to this share of their tensor's largest.
const SLACK: f64 = 4e-6;
/// How many faulty tensors are named.
const MAX_NAMED: usize = 3;

/// The tensors of one type. An error is the root mean square of the differences over that of the source's values.
#[derive(Debug, Clone, Serialize)]
pub struct TypeErrors {
    pub format: &'static str,
    pub tensors: usize,
    /// Over all of their values.
    pub error: f64,
    pub worst_error: f64,
    pub worst_tensor: String,
}

#[derive(Clone, Default)]
struct Sums {
    squares: f64,
    misses: f64,
    largest: f32,
    /// The row that is furthest past what is allowed: by how much, its index and its error.
    worst: (f64, usize, f64),
    unreadable: Option<String>,
}

impl Sums {
    fn add(&mut self, other: Self) {
        (self.squares, self.misses) = (self.squares + other.squares, self.misses + other.misses);
        self.largest = self.largest.max(other.largest);
        self.worst = if other.worst.0 > self.worst.0 { other.worst } else { self.worst };
        self.unreadable = self.unreadable.take().or(other.unreadable);
    }

    fn error(&self) -> f64 {
        if self.squares > 0.0 { (self.misses / self.squares).sqrt() } else { 0.0 }
    }

    fn fault(&self, Weight { name, stored, .. }: &Weight) -> Option<String> {
        let (excess, row, error) = self.worst;
        self.unreadable.clone().or_else(|| {
            let (error, limit, format) = (100.0 * error, 100.0 * stored.rounding_limit(), stored.name());
            (excess > SLACK * (1.0 + f64::from(self.largest)))
                .then(|| format!("row {row} of {name} is off by {error:.1}%, where {format} accounts for {limit:.1}%"))
        })
    }
}

/// Returns whether both have the same tensors in the same shapes.
pub fn compare(
    source: &CanonicalModel,
    output: &CanonicalModel,
    omitted: &[&str],
    progress: &dyn Progress,
    report: &mut Report,
) -> Result<bool> {
    let (mut pairs, mut faults) = pair(source, output, omitted, report);
    let correspond = faults.is_empty();
    let [tower, copy] = [source, output].map(vision_tower);
    for wanted in tower.values().filter(|_| !copy.is_empty()) {
        match copy.get(&wanted.name).filter(|found| found.shape == wanted.shape) {
            Some(found) => pairs.push([wanted, found]),
            None => faults.push(format!("{} is missing, or has another shape", wanted.name)),
        }
    }
    let (mut starts, mut jobs) = (Vec::new(), 0);
    for [wanted, _] in &pairs {
        starts.push(jobs);
        jobs += wanted.matrix.rows.div_ceil(job_rows(wanted));
    }
    let bytes = |found: &Weight, rows: usize| (rows * found.matrix.format.row_bytes(found.matrix.cols)) as u64;
    progress.start("comparing tensors", pairs.iter().map(|[_, found]| bytes(found, found.matrix.rows)).sum());
    let sums = Mutex::new(vec![Sums::default(); pairs.len()]);
    parallel(jobs, |job| {
        let index = starts.partition_point(|&start| start <= job) - 1;
        let [wanted, found] = pairs[index];
        let first = (job - starts[index]) * job_rows(wanted);
        let rows = first..wanted.matrix.rows.min(first + job_rows(wanted));
        let values = views::read(&wanted.matrix, rows.clone())?;
        let part = match views::read(&found.matrix, rows.clone()) {
            Ok(read) => measure(found, first, &values, &read),
            Err(error) => Sums { unreadable: Some(error.to_string()), ..Sums::default() },
        };
        sums.lock().unwrap_or_else(PoisonError::into_inner)[index].add(part);
        progress.advance(bytes(found, rows.len()));
        Ok(())
    })?;

    let mut by_type = BTreeMap::new();
    for ([_, found], sums) in pairs.iter().zip(sums.into_inner().unwrap_or_else(PoisonError::into_inner)) {
        faults.extend(sums.fault(found));
        let (all, count, worst) = by_type.entry(found.stored).or_insert((Sums::default(), 0, (0.0, &found.name)));
        *worst = if sums.error() > worst.0 { (sums.error(), &found.name) } else { *worst };
        *count += 1;
        all.add(sums);
    }
    report.tensors = Vec::from_iter(by_type.into_iter().map(|(format, (all, tensors, (worst_error, name)))| {
        TypeErrors { format: format.name(), tensors, error: all.error(), worst_error, worst_tensor: name.clone() }
    }));
    let more = faults.len().saturating_sub(MAX_NAMED);
    report.faults.extend(faults.into_iter().take(MAX_NAMED));
    report.faults.extend((more > 0).then(|| format!("{more} more tensors are wrong")));
    Ok(correspond)
}

fn job_rows(weight: &Weight) -> usize {
    JOB_VALUES.div_ceil(weight.matrix.cols)
}

/// Empty if the model has none, or one that the converter would not copy.
fn vision_tower(model: &CanonicalModel) -> BTreeMap<String, Weight> {
    let weight = |VisionTensor { name, shape, format, data }| {
        let cols = shape.last().map_or(1, |&cols| cols.max(1));
        let matrix = Matrix::new(format, data.len() / format.row_bytes(cols), cols, data, [].into()).ok()?.named(&name);
        Some((name.clone(), Weight { name, shape, matrix, is_vector: false, stored: format }))
    };
    model.checkpoint.vision_tower().unwrap_or_default().into_iter().filter_map(weight).collect()
}

/// Each of the source's weights with the output's, and what is wrong with those that have no partner.
fn pair<'a>(
    source: &'a CanonicalModel,
    output: &'a CanonicalModel,
    omitted: &[&str],
    report: &mut Report,
) -> (Vec<[&'a Weight; 2]>, Vec<String>) {
    // One format may tie the head to the embedding where the other stores it apart.
    let find = |model: &'a CanonicalModel, name: &str| {
        model.get(name).or_else(|| model.get(EMBEDDING).filter(|_| name == LM_HEAD))
    };
    let added = output.weights.iter().filter(|weight| source.get(&weight.name).is_none());
    let (mut pairs, mut faults, mut left_out) = (Vec::new(), Vec::new(), 0);
    for Weight { name, .. } in source.weights.iter().chain(added) {
        let of_draft = name.starts_with(MTP_PREFIX);
        match (find(source, name), find(output, name)) {
            (Some(wanted), Some(found)) if wanted.shape == found.shape => pairs.push([wanted, found]),
            (Some(wanted), Some(found)) => {
                faults.push(format!("{name} has shape {:?}, and in the source {:?}", found.shape, wanted.shape));
            }
            (Some(_), None) if omitted.contains(&name.as_str()) => left_out += 1,
            (Some(_), None) => match output.draft_head_error.as_ref().filter(|_| of_draft) {
                Some(why) if faults.is_empty() => faults.push(format!("its draft head cannot be read: {why}")),
                Some(_) => {}
                None => faults.push(format!("{name} is missing")),
            },
            (None, _) => faults.push(format!("{name} is not in the source")),
        }
    }
    report.skipped.extend((left_out > 0).then(|| format!("{left_out} tensors are not in the output")));
    if output.has_draft_head() {
        report.skipped.push("the draft head's tensors were compared, but it was not run".into());
    }
    (pairs, faults)
}

/// Compares some rows, from `first` on.
fn measure(weight: &Weight, first: usize, wanted: &[f32], found: &[f32]) -> Sums {
    let (cols, limit) = (weight.matrix.cols, weight.stored.rounding_limit());
    // Some formats round one more than a norm's weight.
    let offset = if weight.is_vector && weight.name.contains("norm") { 1.0 } else { 0.0 };
    let mut sums = Sums { largest: encode::largest(wanted), ..Sums::default() };
    for (row, (wanted, found)) in (first..).zip(wanted.chunks(cols).zip(found.chunks(cols))) {
        let (squares, misses) = (squared(wanted, found, |a, _| a), squared(wanted, found, |a, b| a - b));
        let [size, miss] = [squares, misses].map(|sum| (sum / cols as f64).sqrt());
        let worst = (miss - limit * (size + offset), row, miss / (size + offset));
        sums.add(Sums { squares, misses, worst, ..Sums::default() });
    }
    sums
}

/// The sum of the squares of `of`, in lanes so that it vectorizes.
fn squared(a: &[f32], b: &[f32], of: impl Fn(f64, f64) -> f64) -> f64 {
    let square = |a: &f32, b: &f32| of(f64::from(*a), f64::from(*b)).powi(2);
    let ((a, a_rest), (b, b_rest), mut lanes) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| lanes[lane] += square(&a[lane], &b[lane]));
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| square(a, b))).sum()
}
