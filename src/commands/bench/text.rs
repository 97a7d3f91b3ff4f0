//! The figures as tables.

use super::{
    health::{Drafts, Worker},
    measure::{Figures, Traffic},
};
use crate::common::report::printable;

const LIMIT: &str = "\
The limit is one decode step in: read / memory bandwidth + missed / (bus + CPU bandwidth).
Read is the dense weights, each expert used, the KV cache and the recurrent state; missed is experts not cached.";

pub fn report(model: &str, rounds: u32, workers: &[Worker], cases: &[Figures]) -> String {
    let mut parts = vec![format!("{} (rounds: {rounds})", printable(model))];
    let header = ["case", "decode tok/s", "total tok/s", "TTFT ms", "prefill tok/s"];
    let speed = |case: &Figures| {
        let rest = [case.total_tok_s, case.ttft_ms, case.prefill_tok_s].map(|figure| format!("{figure:.1}"));
        let [total, ttft, prefill] = rest;
        [case.case.clone(), cell(case.decode_tok_s, 1.0, ""), total, ttft, prefill]
    };
    parts.push(table(header, cases.iter().map(speed)));

    let traffic = cases.iter().flat_map(|case| [(case, "prefill", &case.prefill), (case, "decode", &case.decode)]);
    let traffic = traffic.filter(|(.., traffic)| traffic.hit_rate.is_some()).map(|(case, phase, traffic)| {
        let &Traffic { hit_rate, pcie_bytes_per_token: pcie, cpu_bytes_per_token: cpu } = traffic;
        [case.case.clone(), phase.into(), cell(hit_rate, 100.0, "%"), cell(pcie, 1e-6, ""), cell(cpu, 1e-6, "")]
    });
    parts.push(match traffic.collect::<Vec<_>>() {
        rows if rows.is_empty() => "No expert cache was in use, so there is no hit rate and no PCIe traffic.".into(),
        rows => table(["case", "experts in", "hit rate", "PCIe MB/token", "CPU MB/token"], rows),
    });

    let drafts = Vec::from_iter(cases.iter().filter(|case| case.drafts.drafted > 0.0).map(|case| {
        let Drafts { drafted, accepted } = case.drafts;
        [case.case.clone(), drafted.to_string(), cell(Some(accepted / drafted), 100.0, "%")]
    }));
    if !drafts.is_empty() {
        parts.push(table(["case", "tokens drafted", "accepted"], drafts));
    }

    let limits = cases.iter().filter_map(|case| {
        let limit = case.limit.as_ref()?;
        let [read, missed] =
            [limit.device_bytes_per_step, limit.missed_bytes_per_step].map(|b| cell(Some(b), 1e-6, ""));
        Some([
            case.case.clone(),
            read,
            missed,
            cell(limit.decode_tok_s, 1.0, ""),
            cell(case.share_of_limit, 100.0, "%"),
        ])
    });
    if cases.iter().any(|case| case.limit.is_some()) {
        parts.push(table(["case", "read MB/step", "missed MB/step", "limit tok/s", "reached"], limits));
        parts.push(workers.iter().map(bandwidths).fold(LIMIT.into(), |text, line| format!("{text}\n{line}")));
    }
    parts.join("\n\n")
}

fn bandwidths(worker: &Worker) -> String {
    let (known, rate) = (worker.bandwidths.unwrap_or_default(), |rate| cell(rate, 1e-9, " GB/s"));
    let mut text = printable(&format!("{} ({}): memory {}", worker.id, worker.device, rate(known.memory)));
    if worker.device != "cpu" {
        text += &format!(", bus {}, CPU {}", rate(known.bus), rate(known.cpu));
    }
    text
}

fn cell(figure: Option<f64>, scale: f64, unit: &str) -> String {
    figure.map_or("unknown".into(), |figure| format!("{:.1}{unit}", figure * scale))
}

/// The first column is set to the left, and the others to the right.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate();
        cells
            .map(|(i, (cell, width))| if i == 0 { format!("{cell:width$}") } else { format!("  {cell:>width$}") })
            .collect()
    };
    rows.iter().map(line).collect::<Vec<String>>().join("\n")
}
