//! A folder of safetensors, laid out as each architecture and each quantization is published.

mod container;
mod names;
mod packing;
mod quantization;

use serde_json::Value;
use spillway_backend::{FP8_BLOCK, Format};
use spillway_checkpoint::Companion;

use self::container::Stored;
pub use self::container::{Entry, dtype, header};
use self::names::{Kind, Tensor};
pub(crate) use self::packing::{Global, hash_constants};
use self::quantization::Dialect;
use crate::part::{File, Part};
use crate::plan::Wish;
use crate::{Planner, Result, Source, folder};

const QUANTIZED: [Format; 3] = [Format::Fp8Block, Format::Nvfp4, Format::Mxfp4];
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

pub fn lay_out(source: &Source, planner: &mut Planner<'_>) -> Result<Vec<File>> {
    let float = if planner.format.is_float() { planner.format } else { Format::Bf16 };
    let vision = vision(source, planner);
    let trunk = if vision.is_some() { "model.language_model." } else { "model." };
    let asks_for_blocks = planner.options.rules.iter().any(|rule| !rule.format.is_float());
    let is_quantized = asks_for_blocks || !planner.format.is_float();
    let is_mixed = planner.options.rules.iter().any(|rule| !rule.format.is_float() && rule.format != planner.format);
    let fuses = match source.architecture.as_str() {
        "granitemoe" => true,
        "gpt_oss" => !is_quantized || planner.format == Format::Mxfp4 && !is_mixed,
        _ => source.is_hybrid() && !is_quantized,
    };
    let mut tensors = Vec::new();
    for tensor in names::tensors(source, trunk, fuses)? {
        let format = choose(source, &tensor, fuses, float, planner)?;
        tensors.push((tensor, format));
    }
    let dialect = Dialect::of(&tensors);
    caveats(source, &tensors, planner);

    let mut stored = packing::stored(source, &tensors, dialect);
    let mut config = folder::config(source)?;
    if let Some(table) = tensors.iter().find(|(tensor, _)| tensor.kind == Kind::Table) {
        config["split_ngram_parts"] = table.0.matrices.len().into();
    }
    set_dtype(&mut config, float);
    let mut files = folder::tokenizer_files(source)?;
    if let Some((outer, tower)) = vision {
        config = nested(outer, config, float);
        files.extend(folder::copies(source, &PROCESSOR_FILES)?);
        stored.extend(tower.into_iter().map(|Companion { name, shape, format, data }| Stored {
            entries: vec![Entry::new(name, container::dtype(format), shape)],
            parts: vec![Part::blob(data)],
        }));
    }
    if let Some(settings) = dialect.map(|dialect| dialect.describe(&tensors, trunk)) {
        config["quantization_config"] = settings;
    }
    files.extend(container::shards(stored));
    files.push(folder::json_file("config.json", &config));
    Ok(files)
}

fn choose(
    source: &Source,
    tensor: &Tensor<'_>,
    fuses: bool,
    float: Format,
    planner: &mut Planner<'_>,
) -> Result<Format> {
    let first = tensor.weights[0];
    let (name, is_expert) = (first.name.as_str(), tensor.kind.is_experts());
    let is_decay = name.ends_with(".A_log") || name.ends_with(".linear_attn.norm.weight");
    let is_projection =
        ["_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"].iter().any(|end| name.ends_with(end));
    let only_experts = source.architecture == "gpt_oss" && fuses;
    let (wanted, why) = if is_decay && first.stored == Format::F32 {
        (Format::F32, Some("it is F32 in the source, and errors in it grow from token to token"))
    } else if planner.format.is_float() || is_projection && (is_expert || !only_experts) && !tensor.is_special() {
        (planner.format, None)
    } else {
        (float, Some("engines load it unquantized"))
    };
    let may_pack =
        !first.is_vector && tensor.kind != Kind::Table && !name.contains("embed_tokens") && name != "mtp.fc.weight";
    let is_asked =
        |format: &Format| *format == planner.format || planner.options.rules.iter().any(|rule| rule.format == *format);
    let packed = QUANTIZED.into_iter().filter(is_asked).filter(|_| may_pack && (is_expert || !only_experts));
    let allowed = Vec::from_iter([float, Format::Bf16, Format::F16, Format::F32].into_iter().chain(packed));
    let shape = tensor.planned_shape();
    planner.choose(Wish { name: &tensor.name, weights: &tensor.weights, shape: &shape, wanted, why, allowed: &allowed })
}

/// Says where a layout is sound, but an engine is known not to take it.
fn caveats(source: &Source, tensors: &[(Tensor<'_>, Format)], planner: &mut Planner<'_>) {
    let is_ragged = |size: usize| size > FP8_BLOCK && !size.is_multiple_of(FP8_BLOCK);
    let ragged = tensors.iter().find(|(tensor, format)| {
        *format == Format::Fp8Block && (is_ragged(tensor.matrices[0].rows) || is_ragged(tensor.matrices[0].cols))
    });
    if let Some((tensor, _)) = ragged {
        planner.note(format_args!(
            "some FP8 matrices, such as {}, end in partial blocks, which transformers does not dequantize correctly",
            tensor.name
        ));
    }
    let experts = tensors.iter().filter(|(tensor, format)| tensor.kind.is_experts() && !format.is_float());
    let unloadable = experts.map(|(tensor, format)| (tensor.kind, *format)).find(|&(kind, format)| {
        match source.architecture.as_str() {
            "gpt_oss" => kind == Kind::Experts,
            "granitemoe" => format != Format::Fp8Block,
            _ => format == Format::Nvfp4,
        }
    });
    if let Some((_, format)) = unloadable {
        planner.note(format_args!("transformers does not load this architecture's experts in {}", format.name()));
    }
}

/// The published config and the vision tower, if the source has one that can be copied.
fn vision(source: &Source, planner: &mut Planner<'_>) -> Option<(Value, Vec<Companion>)> {
    let outer = folder::published_config(source).filter(|config| config["vision_config"].is_object())?;
    match source.checkpoint.vision_tower() {
        Ok(tower) if !tower.is_empty() && source.is_hybrid() && outer["text_config"].is_object() => {
            return Some((outer, tower));
        }
        Ok(_) => planner.note("the result is the language model alone"),
        Err(why) => planner.note(format_args!("the result is the language model alone, without a vision tower: {why}")),
    }
    None
}

/// A multimodal config, with what has changed in its language model's.
fn nested(mut outer: Value, text: Value, float: Format) -> Value {
    for key in ["mtp_num_hidden_layers", "split_ngram_parts"].into_iter().filter(|key| text.get(key).is_some()) {
        outer["text_config"][key] = text[key].clone();
    }
    set_dtype(&mut outer["text_config"], float);
    set_dtype(&mut outer, float);
    outer
}

/// Also drops the source's quantization.
fn set_dtype(config: &mut Value, float: Format) {
    let Some(config) = config.as_object_mut() else { return };
    config.shift_remove("quantization_config");
    for key in ["dtype", "torch_dtype"] {
        config.insert(key.into(), if float == Format::F16 { "float16" } else { "bfloat16" }.into());
    }
}
