//! `spillway doctor`: this machine, its devices and their kernels, in a form to paste into a bug report.
//!
//! Nothing is printed until all is known, as a fault in a driver or a kernel starts the process over.

mod system;
mod text;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use spillway_kernels::Tuning;
use spillway_kernels::device_query::{self, Facts};
use spillway_worker::{
    Config, DeviceSpec, HostMemory,
    examine::{Findings, as_map, examine_with},
};

use crate::{
    args,
    common::{model, report::say},
    supervisor::restart,
};

#[derive(Serialize)]
struct Report {
    version: &'static str,
    #[serde(serialize_with = "as_map")]
    system: Facts,
    host_memory: HostMemory,
    model: Option<Subject>,
    devices: Vec<Findings>,
}

#[derive(Serialize)]
struct Subject {
    name: String,
    architecture: Option<String>,
    /// Why it cannot be served, in which case the kernels are those of the made-up model.
    error: Option<String>,
}

pub fn run(args: args::Doctor) -> Result<()> {
    let watch = restart::watch(&args.engine, restart::REPORT_TIMEOUT)?;
    let nothing = spillway_hub::Model { path: Default::default(), name: String::new() };
    let mut config = Config { watch, ..model::worker_config(nothing, DeviceSpec::Auto, args.engine) };
    let (mut model, mut source) = (None, None);
    if let Some(given) = args.model {
        let name = given.to_string_lossy().into_owned();
        let read = spillway_hub::lookup::on_disk(&given).and_then(|found| {
            config.model = found.path;
            model::read(&config)
        });
        let error = read.as_ref().err().map(|error| format!("{error:#}"));
        source = read.ok().map(|(source, _)| source);
        model = Some(Subject { name, architecture: source.as_ref().map(|it| it.architecture().into()), error });
    }

    let (software, found) = device_query::list_devices(&config.watch);
    let specs = if args.device.is_empty() { found } else { args.device };
    let tuning = Tuning { afresh: args.tune, ..Tuning::default() };
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        system: [system::facts(), software].concat(),
        host_memory: HostMemory::read(),
        model,
        devices: specs.into_iter().map(|spec| examine_with(spec, &config, source.as_ref(), &tuning)).collect(),
    };
    let home = std::env::home_dir().unwrap_or_default();
    let hide = |text: &str| shorten(text, &home.to_string_lossy());
    say(&if args.json {
        format!("{:#}", edit(serde_json::to_value(&report)?, &hide))
    } else {
        hide(&text::report(&report))
    });
    ensure!(report.model.is_none_or(|model| model.error.is_none()), "the model cannot be served");
    ensure!(report.devices.iter().any(Findings::serves), "no device can serve");
    Ok(())
}

/// Writes the home folder, which holds the user's name, as `~`.
fn shorten(text: &str, home: &str) -> String {
    let home = home.trim_end_matches(std::path::is_separator);
    let in_name = |c: char| c.is_alphanumeric() || "-_".contains(c);
    let (mut shortened, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(home).filter(|_| !home.is_empty()) {
        if !text[..at].ends_with(in_name) && !text[at + home.len()..].starts_with(in_name) {
            shortened.extend([&text[copied..at], "~"]);
            copied = at + home.len();
        }
    }
    shortened + &text[copied..]
}

fn edit(value: Value, change: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| edit(item, change)).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, field)| (key, edit(field, change))).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_home_folder_itself_is_shortened() {
        let text = "/home/李/m, \"/home/李\" /home/李四 /mnt/home/李";
        assert_eq!(shorten(text, "/home/李/"), "~/m, \"~\" /home/李四 /mnt/home/李");
        assert_eq!([shorten(text, "/"), shorten(text, "")], [text; 2]);
    }
}
