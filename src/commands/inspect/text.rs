//! An inspection as people read it.

use spillway_worker::{
    inspect::{Estimate, ExpertPlaces, Outlook},
    size,
};

use super::Report;
use crate::common::report::{columns, printable};

pub fn report(Report { model, inspection: it, stages, .. }: &Report) -> String {
    let experts = format!("{} in a layer, {} for a token", it.experts, it.experts_per_token);
    let serving = it.fallback.as_ref().unwrap_or(&it.plan).sizes.as_ref().filter(|_| stages.is_empty());
    let facts = [
        serving.filter(|_| it.experts > 0).map(|sizes| ("experts lie", places(sizes.expert_bytes))),
        it.decode.as_ref().map(|estimate| ("decode", speed(estimate))),
        Some(("architecture", it.architecture.clone())),
        Some(("layers", it.layers.to_string())),
        (it.experts > 0).then_some(("experts", experts)),
        Some(("vocabulary", format!("{}{}", it.vocabulary, if it.tied_head { ", with a tied head" } else { "" }))),
        Some(("context", format!("{} tokens", it.max_context))),
    ];
    let facts = columns(facts.into_iter().flatten().map(|(name, value)| [name.into(), value]), &[]);

    let row = |class: &str, format: &str, parameters: u64, bytes: u64| {
        let bits = 8.0 * bytes as f64 / parameters as f64;
        [class.into(), format.into(), count(parameters), size(bytes), format!("{bits:.2}")]
    };
    let header = ["class", "format", "parameters", "size", "bits each"].map(String::from);
    let rows = it.tensors.iter().map(|line| row(line.class, line.format, line.parameters, line.bytes));
    let tensors =
        columns([header].into_iter().chain(rows).chain([row("all", "", it.parameters, it.bytes)]), &[2, 3, 4]);

    let mut parts = vec![format!("{}\n{facts}", printable(model)), format!("Weights\n{tensors}")];
    if stages.is_empty() {
        parts.push(plan(&it.plan));
        parts.extend(it.fallback.iter().map(|cpu| format!("--device auto would turn to the CPU.\n{}", plan(cpu))));
    }
    parts.extend(stages.iter().zip(1..).map(|(stage, number)| {
        format!("Stage {number} runs layers {} to {}.\n{}", stage.first_layer, stage.end_layer - 1, plan(&stage.plan))
    }));
    parts.extend(
        it.decode
            .iter()
            .map(|estimate| format!("The estimate of decode speed assumes\n  {}", estimate.assumptions.join("\n  "))),
    );
    parts.extend(it.warnings.iter().map(|warning| format!("Warning: {}", printable(warning))));
    parts.join("\n\n")
}

fn places(experts: ExpertPlaces) -> String {
    let places = [(experts.vram, "in VRAM"), (experts.ram, "in RAM"), (experts.disk, "on disk")];
    let part =
        |(bytes, place)| format!("{} {place} ({:.0}%)", size(bytes), 100.0 * bytes as f64 / experts.total() as f64);
    Vec::from_iter(places.into_iter().filter(|&(bytes, _)| bytes > 0).map(part)).join(", ")
}

fn speed(estimate: &Estimate) -> String {
    let rate = |rate: f64| format!("{rate:.*}", usize::from(rate < 10.0));
    let plain = (estimate.drafts > 0)
        .then(|| format!(", or {} without drafts", rate(estimate.tokens_per_second_without_drafts)));
    format!("an estimated {} tok/s{}", rate(estimate.tokens_per_second), plain.unwrap_or_default())
}

fn plan(outlook: &Outlook) -> String {
    let free = [(outlook.free_device_memory, "device"), (outlook.free_host_memory, "host")];
    let free = free.into_iter().filter_map(|(bytes, place)| Some(format!(", {} of {place} memory", size(bytes?))));
    let title = format!("Memory plan for {} ({}{})", outlook.device, outlook.name, free.collect::<String>());
    let Some(sizes) = &outlook.sizes else {
        return format!("{title}\n  It does not fit: {}", outlook.refusal.as_deref().unwrap_or_default());
    };
    let mut rows = Vec::new();
    for (place, total) in
        [(outlook.device.as_str(), sizes.device_bytes), ("host", sizes.host_bytes), ("disk", sizes.disk_bytes)]
    {
        let lines = sizes.memory_plan.iter().filter(|line| line.place == place);
        rows.extend(lines.map(|line| [line.name.clone(), place.into(), size(line.bytes), line.detail.clone()]));
        rows.extend((total > 0).then(|| ["all".into(), place.into(), size(total), String::new()]));
    }
    let (context, requests) = (sizes.max_model_len, sizes.max_running);
    let mut text = format!("{title}\n{}\n", columns(rows, &[2]));
    let requests = if requests == 1 { "1 request at a time".into() } else { format!("{requests} requests at once") };
    let verdict = if sizes.expert_bytes.disk > 0 { "It runs with experts read from disk" } else { "It fits" };
    text += &format!("  {verdict}, with a context of {context} tokens and {requests}.");
    text.extend(sizes.strategy.map(|strategy| format!(" The expert strategy is {strategy}.")));
    text.extend(sizes.warnings.iter().map(|warning| format!("\n  Warning: {warning}")));
    text
}

fn count(parameters: u64) -> String {
    match parameters {
        ..1_000_000 => format!("{:.1} k", parameters as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} M", parameters as f64 / 1e6),
        _ => format!("{:.2} G", parameters as f64 / 1e9),
    }
}
