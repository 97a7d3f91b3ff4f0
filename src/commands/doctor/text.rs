//! The doctor's report as people read it.

use spillway_worker::{examine::Findings, size};

use super::Report;
use crate::common::report::{columns, printable};

pub fn report(report: &Report) -> String {
    let memory = report.host_memory;
    let limit = memory.cgroup_limit.map_or("none that binds".into(), size);
    let memory = [
        ("host memory", memory.total.map(size)),
        ("free host memory", memory.free.map(size)),
        ("cgroup memory limit", Some(limit)),
    ];
    let system = report.system.iter().map(|(name, value)| (*name, Some(value.clone()))).chain(memory);
    let mut parts = vec![format!("Spillway {}\n{}", report.version, facts(system))];
    parts.extend(report.model.iter().map(|model| {
        let known = [("architecture", model.architecture.clone()), ("cannot be served", model.error.clone())];
        format!("Model {}\n{}", printable(&model.name), facts(known))
    }));
    let made_up = report.model.as_ref().is_none_or(|model| model.error.is_some());
    parts.extend(report.devices.iter().map(|findings| device(findings, made_up)));
    parts.join("\n\n")
}

fn device(it: &Findings, made_up: bool) -> String {
    let rate = |rate: f64| format!("{:.1} GB/s", rate / 1e9);
    let pinnable = it.pinnable_memory.map(|bytes| match &it.pin_refusal {
        Some(refusal) => format!("{}, and then {refusal}", size(bytes)),
        None => format!("at least {}", size(bytes)),
    });
    let figures = [
        ("free memory", it.free_memory.map(size)),
        ("pinnable memory", pinnable),
        ("memory bandwidth", it.memory_bandwidth.map(rate)),
        ("bus bandwidth", it.bus_bandwidth.map(rate)),
        ("status", Some(it.status.into())),
        ("reason", it.reason.clone()),
    ];
    let details = it.details.iter().map(|(name, value)| (*name, Some(value.clone())));
    let known = facts([("name", it.name.clone())].into_iter().chain(details).chain(figures));
    if it.kernels.is_empty() {
        return format!("Device {}\n{known}", it.device);
    }

    let kernels = it.kernels.iter().flat_map(|kernel| {
        let chosen = kernel.chosen.clone().unwrap_or_else(|| format!("none is left for {}", kernel.format));
        let lost = kernel.rejected.iter().map(|lost| [String::new(), format!("  not {}: {}", lost.name, lost.reason)]);
        [[kernel.op.into(), chosen]].into_iter().chain(lost)
    });
    let subject = if made_up { "a small made-up model" } else { "the model" };
    format!("Device {0}\n{known}\n\nKernels of {0}, for {subject}\n{1}", it.device, columns(kernels, &[]))
}

fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    columns(facts.into_iter().filter_map(|(name, value)| Some([name.into(), value?])), &[])
}
