//! What a checkpoint says of its INT4.

use std::path::Path;

use super::Layout;
use crate::{Result, Settings};

/// Where AutoGPTQ and AutoAWQ keep their settings, if `config.json` lacks them.
pub const SETTINGS_FILES: [&str; 2] = ["quantize_config.json", "quant_config.json"];
const REORDERED: &str = "groups that are reordered by activation are not supported; choose a quantization without that";

/// The layout of `qweight` tensors, if the settings are those of GPTQ, AWQ or AutoRound.
pub fn layout(folder: &Path, config: &Settings) -> Result<Option<Layout>> {
    if let Some(settings) = config.section("quantization_config")? {
        return of_method(&settings, "");
    }
    for (file, method) in SETTINGS_FILES.into_iter().zip(["gptq", "awq"]) {
        let settings = Settings::read_optional(&folder.join(file))?;
        if settings.value("bits").or(settings.value("w_bit")).is_some() {
            return of_method(&settings, method);
        }
    }
    Ok(None)
}

fn of_method(settings: &Settings, default: &str) -> Result<Option<Layout>> {
    let text = |key: &str| Ok(settings.get::<String>(key)?.map(|text| text.to_lowercase()));
    let layout = match text("quant_method")?.as_deref().unwrap_or(default) {
        "gptq" => {
            settings.only("is_marlin_format", &[false])?;
            let key = if settings.value("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
            settings.only(key, &["gptq", "gptq_v2"])?;
            Layout::Gptq { v1: text(key)?.is_none_or(|format| format == "gptq") }
        }
        "awq" => {
            for key in ["version", "format", "checkpoint_format"] {
                if text(key)?.is_some_and(|packing| packing != "gemm") {
                    return Err(settings.refuse(key, "of AWQ's packings, only \"gemm\" is supported"));
                }
            }
            if text("backend")?.is_some_and(|backend| backend == "llm-awq") {
                return Err(settings.refuse("backend", "only AutoAWQ's packing is supported"));
            }
            Layout::Awq
        }
        "auto-round" | "intel/auto-round" => {
            settings.only("data_type", &["int"])?;
            let key = if settings.value("packing_format").is_some() { "packing_format" } else { "backend" };
            match text(key)?.as_deref() {
                None | Some("auto_round:auto_gptq") => Layout::Gptq { v1: true },
                Some("auto_round" | "auto_round:gptqmodel") => Layout::Gptq { v1: false },
                Some("auto_round:auto_awq") => Layout::Awq,
                _ => return Err(settings.refuse(key, "only AutoRound's GPTQ and AWQ packings are supported")),
            }
        }
        _ => return Ok(None),
    };
    for key in ["rotation", "rotation_config", "spinquant_config"] {
        if settings.value(key).is_some() {
            return Err(settings.refuse(key, "rotated weights are not supported"));
        }
    }
    ["bits", "w_bit"].into_iter().try_for_each(|key| settings.only(key, &[4]))?;
    group_size(settings, "q_group_size")?;
    // With one group, or with static ones, the order of quantizing leaves no trace.
    if group_size(settings, "group_size")? != Some(-1)
        && settings.flag("desc_act")?
        && !settings.flag("static_groups")?
    {
        return Err(settings.refuse("desc_act", REORDERED));
    }
    Ok(Some(layout))
}

/// The `weights` of one of compressed-tensors' groups, whose type is `int`.
pub fn check_compressed(weights: &Settings) -> Result<()> {
    weights.only("num_bits", &[4])?;
    weights.only("strategy", &["group", "channel"])?;
    group_size(weights, "group_size")?;
    match weights.value("actorder") {
        Some(order) if *order == true || *order == "group" || *order == "dynamic" => {
            Err(weights.refuse("actorder", REORDERED))
        }
        _ => Ok(()),
    }
}

fn group_size(settings: &Settings, key: &str) -> Result<Option<i64>> {
    match settings.get::<i64>(key)? {
        Some(size) if size != -1 && (size < 32 || size.count_ones() != 1) => {
            Err(settings.refuse(key, "it must be a power of two from 32, or -1 for whole rows"))
        }
        size => Ok(size),
    }
}
