//! The config fingerprint: what the stages of a group must agree on. Any two would otherwise compute together, and
//! answer nonsense.

use std::collections::BTreeMap;

use spillway_ir::Result;
use spillway_proto::{ConfigMismatch, StageInfo};

use crate::startup::OpenedModel;
use crate::status::Status;
use crate::{Config, StageConfig};

pub fn config_fingerprint(
    config: &Config,
    stage: &StageConfig,
    OpenedModel { source, metadata, files, .. }: &OpenedModel,
    status: &Status,
) -> Result<BTreeMap<String, String>> {
    let switch = |on| if on { "on" } else { "off" }.to_owned();
    let or_auto = |text: String| if text.is_empty() { "auto".into() } else { text };
    let list = |counts: &[usize]| or_auto(Vec::from_iter(counts.iter().map(usize::to_string)).join(","));
    let speculation = match (config.speculation.lookup, config.speculation.head) {
        (Some(false), Some(false)) => "off",
        (Some(false), _) => "head",
        (_, Some(false)) => "lookup",
        _ => "auto",
    };
    let config_fingerprint = [
        ("the version of Spillway", env!("CARGO_PKG_VERSION").into()),
        ("--served-model-name", metadata.name.clone()),
        ("the architecture", format!("{} of {} layers", source.architecture(), source.model.layers())),
        ("the model's settings", short(blake3::hash(source.contents.settings.as_bytes()))),
        ("the weights", short(files.digest(status)?)),
        ("the tokenizer", short(blake3::hash(&metadata.tokenizer_json))),
        ("images", switch(source.vision.is_some())),
        ("--layer-split", list(&stage.layer_split)),
        ("--deterministic", switch(config.memory.deterministic)),
        ("--kv-cache-dtype", if config.fp8_kv_cache { "fp8" } else { "auto" }.into()),
        ("--no-prefix-cache", switch(config.memory.no_prefix_cache)),
        ("--speculation", speculation.into()),
        ("--draft-tokens", list(config.speculation.draft_tokens.as_slice())),
    ];
    Ok(config_fingerprint.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn short(digest: blake3::Hash) -> String {
    digest.to_hex()[..16].into()
}

/// Names the first stage that differs from the first of all, and how.
pub fn mismatch(stages: &[StageInfo]) -> Option<ConfigMismatch> {
    let first = stages.first()?;
    let (index, other) =
        stages.iter().enumerate().find(|(_, info)| info.config_fingerprint != first.config_fingerprint)?;
    let names = first
        .config_fingerprint
        .keys()
        .chain(other.config_fingerprint.keys().filter(|name| !first.config_fingerprint.contains_key(*name)));
    let differences = names.filter_map(|name| {
        let [ours, theirs] =
            [first, other].map(|info| info.config_fingerprint.get(name).map_or("unknown", String::as_str));
        (ours != theirs).then(|| format!("{name} ({ours} and {theirs})"))
    });
    Some(ConfigMismatch {
        reason: format!(
            "stage 1 ({}) and stage {} ({}) differ in {}",
            first.worker,
            index + 1,
            other.worker,
            Vec::from_iter(differences).join(", ")
        ),
        remedy: "start every stage of a group with the same version, checkpoint and flags".into(),
    })
}
