//! Banks, which hold one tensor of every routed expert, cut into those of single experts.

use std::collections::HashMap;

use spillway_ir::{Blob, FP8_BLOCK};

use crate::safetensors::tensor::Tensor;
use crate::skipped::has_ignorable_suffix;
use crate::{Result, Settings};

const SUPPORTED: [&str; 3] = ["bf16", "fp8_block", "nvfp4"];
/// Layouts that are tiled for one family of GPU kernels.
const GPU_SPECIFIC: [(&str, &str); 2] = [("nvfp4_marlin", "vLLM's Marlin"), ("nvfp4_b12x", "FlashInfer's b12x")];

/// Refuses the layouts that are not implemented.
pub fn check_layouts(index: &Settings) -> Result<()> {
    let common = index.get::<String>("quant_format")?.map(|layout| ("quant_format", layout));
    let by_layer = index.get::<Vec<String>>(super::LAYER_FORMATS)?.into_iter().flatten();
    for (key, layout) in common.into_iter().chain(by_layer.map(|layout| (super::LAYER_FORMATS, layout))) {
        if let Some((_, kernels)) = GPU_SPECIFIC.iter().find(|(known, _)| *known == layout) {
            let why = format!(
                "{layout} experts are tiled for {kernels} kernels; use the original checkpoint, or convert it again \
                 for FreeToken's Triton kernels"
            );
            return Err(index.refuse(key, why));
        }
        if !SUPPORTED.contains(&layout.as_str()) {
            let supported = SUPPORTED.join(", ");
            let why = format!("{layout} experts are not supported, only {supported}; use the original checkpoint");
            return Err(index.refuse(key, why));
        }
    }
    Ok(())
}

/// Each expert's tensors, named as those of a dense block. `layers` are the canonical names of the blocks with experts.
pub fn split(banks: Vec<Tensor>, layers: &[String], experts: usize) -> Result<Vec<(String, Tensor)>> {
    let mut by_layer = HashMap::new();
    for bank in banks.into_iter().filter(|bank| !has_ignorable_suffix(&bank.name)) {
        let (role, layer) = bank.name.split_once("#L").map_or((bank.name.as_str(), None), |(a, b)| (a, Some(b)));
        let held = match layer.map(str::parse::<usize>) {
            None => 0..layers.len(),
            Some(Ok(layer)) if layer < layers.len() => layer..layer + 1,
            Some(_) => {
                return Err(bank.refuse(format_args!("is for none of the {} layers with a router", layers.len())));
            }
        };
        if bank.data.is_empty() || bank.shape.first() != Some(&(held.len() * experts)) {
            let (shape, wanted) = (&bank.shape, held.len() * experts);
            return Err(bank.refuse(format_args!("has shape {shape:?}, but config.json calls for {wanted} experts")));
        }
        for (index, layer) in held.enumerate() {
            let own = bank.rows(index * experts..(index + 1) * experts)?;
            if by_layer.insert((layer, role.replace("_packed", "")), own).is_some() {
                return Err(bank.refuse(format_args!("repeats another bank of layer {layer}")));
            }
        }
    }
    let mut tensors = Vec::new();
    for ((layer, role), bank) in &by_layer {
        let part = ["gate_up", "down"].into_iter().find(|part| role.starts_with(part));
        let (part, rest) = part.map_or(("", "?"), |part| (part, &role[part.len()..]));
        let fp8 = by_layer.get(&(*layer, part.into())).filter(|codes| codes.is_e4m3());
        let (role, bank) = match (rest, fp8) {
            ("", _) => ("weight", bank.clone()),
            ("_scale", Some(codes)) => ("weight_scale_inv", unpadded(bank, codes)),
            ("_scale", None) => ("weight_scale", bank.clone()),
            ("_global", _) => ("weight_global", bank.clone()),
            _ => return Err(bank.refuse("is an unknown bank; ignoring it might change the results")),
        };
        for expert in 0..experts {
            let tensor = Tensor { shape: bank.shape[1..].into(), ..bank.rows(expert..expert + 1)? };
            tensors.push((format!("{}.experts.{expert}.{part}_proj.{role}", layers[*layer]), tensor));
        }
    }
    Ok(tensors)
}

/// Later versions widen the rows of block scales, until an expert's take a multiple of 16 bytes.
fn unpadded(scales: &Tensor, codes: &Tensor) -> Tensor {
    let wanted = codes.shape.last().map_or(0, |cols| cols.div_ceil(FP8_BLOCK));
    let &[experts, rows, stored] = &scales.shape[..] else { return scales.clone() };
    if stored <= wanted {
        return scales.clone();
    }
    let (size, padded) = (scales.dtype.bitsize() / 8, scales.data.clone());
    let data = Blob::derived(experts * rows, wanted * size, move |first, out| {
        let mut read = vec![0; out.len() / wanted * stored];
        padded.read_at(first * stored * size, &mut read)?;
        let rows = out.chunks_mut(wanted * size).zip(read.chunks(stored * size));
        rows.for_each(|(out, row)| out.copy_from_slice(&row[..out.len()]));
        Ok(())
    });
    Tensor { shape: vec![experts, rows, wanted], data, ..scales.clone() }
}
