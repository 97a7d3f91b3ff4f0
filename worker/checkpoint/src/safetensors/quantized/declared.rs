//! Refuses the quantizations that are not implemented, by what a checkpoint says of itself and by the tensors that
//! they leave. The settings never choose a matrix's format, so a mixture needs no list of modules.

use std::collections::HashMap;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;
use spillway_ir::FP8_BLOCK;

use super::int4::{self, Layout};
use crate::safetensors::tensor::Tensor;
use crate::{Result, Settings};

const SUPPORTED: &str = "safetensors may be unquantized, FP8, MXFP8, NVFP4, MXFP4, or the INT4 of GPTQ, AWQ, \
                         AutoRound or compressed-tensors";
const MODELOPT_ALGORITHMS: [&str; 8] = [
    "FP8",
    "FP8_BLOCK_SCALES",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MIXED_PRECISION",
];
const ZERO_POINTS: &str = "weight_zero_point";
/// Parts of the names of tensors that change what a weight means, and what they belong to.
const UNSUPPORTED: [(&str, &str); 5] = [
    (".absmax", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    ("pre_quant_scale", "ModelOpt's AWQ or SmoothQuant"),
    ("svdquant", "SVDQuant"),
    (ZERO_POINTS, "a quantization with zero points that is not INT4"),
];

/// Gives the layout of any `qweight` tensors.
pub fn check_settings(folder: &Path, config: &Settings) -> Result<Option<Layout>> {
    if let Some(settings) = Settings::read_optional(&folder.join("hf_quant_config.json"))?.section("quantization")? {
        modelopt(&settings)?;
    }
    let layout = int4::layout(folder, config)?;
    if let Some(settings) = config.section("quantization_config")?.filter(|_| layout.is_none()) {
        other_method(&settings)?;
    }
    Ok(layout)
}

fn other_method(settings: &Settings) -> Result<()> {
    match settings.get::<String>("quant_method")?.as_deref() {
        Some("fp8") => {
            settings.only("fmt", &["e4m3", "float8_e4m3fn"])?;
            settings.only("weight_block_size", &[json!([FP8_BLOCK, FP8_BLOCK])])
        }
        Some("mxfp8") => settings.only("weight_block_size", &[json!([1, 32])]),
        Some("mxfp4" | "fbgemm_fp8") => Ok(()),
        Some("compressed-tensors") => compressed_tensors(settings),
        Some("modelopt") => modelopt(settings),
        None if settings.value("quant_algo").is_some() => modelopt(settings),
        _ => Err(settings.refuse("quant_method", SUPPORTED)),
    }
}

/// The objects within the object under a key.
fn members(settings: &Settings, key: &str) -> Result<Vec<Settings>> {
    let Some(all) = settings.section(key)? else { return Ok(Vec::new()) };
    let objects = all.entries().filter(|(_, value)| value.is_object());
    objects.filter_map(|(key, _)| all.section(key).transpose()).collect()
}

fn modelopt(settings: &Settings) -> Result<()> {
    for settings in members(settings, "quantized_layers")?.iter().chain([settings]) {
        settings.only("quant_algo", &MODELOPT_ALGORITHMS)?;
        if settings.get::<String>("quant_algo")?.is_some_and(|algorithm| algorithm.contains("NVFP4")) {
            settings.only("group_size", &[16])?;
        }
    }
    Ok(())
}

fn compressed_tensors(settings: &Settings) -> Result<()> {
    for (key, what) in [("transform_config", "rotated weights"), ("moe_sparsity_config", "pruned experts")] {
        if settings.section(key)?.is_some() {
            return Err(settings.refuse(key, format_args!("{what} are not supported")));
        }
    }
    if let Some(sparsity) = settings.section("sparsity_config")? {
        sparsity.only("format", &["dense"])?;
    }
    for group in members(settings, "config_groups")? {
        let Some(weights) = group.section("weights")? else { continue };
        let bits = weights.size("num_bits", Some(8))?;
        if weights.get::<String>("type")?.as_deref() != Some("float") {
            let format: String = group.get("format")?.or(settings.get("format")?).unwrap_or_default();
            if format != "pack-quantized" {
                let why = format!("{bits}-bit {format} weights are not supported; {SUPPORTED}");
                return Err(weights.refuse("type", why));
            }
            int4::check_compressed(&weights)?;
            continue;
        }
        weights.only("num_bits", &[4, 8])?;
        weights.only("symmetric", &[true])?;
        if bits == 4 {
            weights.only("group_size", &[16, 32])?;
        } else {
            weights.only("strategy", &["tensor", "channel", "block"])?;
            weights.only("block_structure", &[json!([FP8_BLOCK, FP8_BLOCK])])?;
        }
    }
    Ok(())
}

/// Some writers store the zero points of symmetric weights too.
pub fn is_all_zero_point(tensor: &Tensor) -> bool {
    tensor.name.ends_with(ZERO_POINTS) && tensor.is_few_zeros()
}

/// Catches what the settings leave unsaid.
pub fn check_tensors(tensors: &HashMap<String, Tensor>) -> Result<()> {
    let foreign = tensors.values().filter_map(|tensor| {
        let (_, owner) = UNSUPPORTED.into_iter().find(|(part, _)| tensor.name.contains(part))?;
        let is_int4 = tensor.name.ends_with(ZERO_POINTS) && tensor.dtype == Dtype::I32;
        (!is_int4 && !is_all_zero_point(tensor)).then_some((tensor, owner))
    });
    foreign.min_by_key(|(tensor, _)| &tensor.name).map_or(Ok(()), |(tensor, owner)| {
        Err(tensor.refuse(format_args!("belongs to {owner}, which is not supported; {SUPPORTED}")))
    })
}
