//! A folder of safetensors, laid out as each architecture and each quantization is published.

mod container;
mod names;
mod packing;
mod quantization;

use std::collections::BTreeSet;

use serde_json::Value;
use spillway_checkpoint::{ExpertStorage, VisionTensor, Weight};
use spillway_ir::Format;

use self::container::Stored;
pub use self::container::{Entry, dtype, header};
use self::names::{Kind, Tensor};
pub(crate) use self::packing::{GlobalScale, hash_constants};
use self::quantization::QuantMethod;
use crate::part::{File, Part};
use crate::plan::TypeRequest;
use crate::{CanonicalModel, Planner, Result, folder};

const QUANTIZED: [Format; 3] = [Format::Fp8Block, Format::Nvfp4, Format::Mxfp4];
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

pub fn lay_out(source: &CanonicalModel, planner: &mut Planner<'_>) -> Result<Vec<File>> {
    let float = if planner.format.is_float() { planner.format } else { Format::Bf16 };
    let vision = vision(source, planner);
    let trunk = if vision.is_some() { names::NESTED } else { source.schema().trunk };
    let asks_for_blocks = planner.options.rules.iter().any(|rule| !rule.format.is_float());
    let is_quantized = asks_for_blocks || !planner.format.is_float();
    let is_mixed = planner.options.rules.iter().any(|rule| !rule.format.is_float() && rule.format != planner.format);
    let experts = source.schema().experts;
    let fuses = match experts {
        ExpertStorage::OneByOne => false,
        ExpertStorage::Fused => true,
        ExpertStorage::FusedUnlessQuantized | ExpertStorage::FusedForTransformers | ExpertStorage::FusedEitherWay => {
            !is_quantized
        }
        ExpertStorage::Interleaved => !is_quantized || planner.format == Format::Mxfp4 && !is_mixed,
    };
    let tensors = names::tensors(source, trunk, fuses)?;
    let has_whole_blocks = tensors.iter().any(|tensor| tensor.is_projection() && !tensor.has_partial_blocks());
    let defaults = Defaults { float, only_experts: experts == ExpertStorage::Interleaved && fuses, has_whole_blocks };
    let chosen = tensors.into_iter().map(|tensor| defaults.choose(&tensor, planner).map(|format| (tensor, format)));
    let tensors = chosen.collect::<Result<Vec<_>>>()?;
    let method = QuantMethod::of(&tensors);
    note_incompatibilities(source, &tensors, method, planner);

    let mut stored = packing::stored(source, &tensors, method);
    let mut config = folder::config(source)?;
    if let Some(table) = tensors.iter().find(|(tensor, _)| tensor.kind == Kind::Table) {
        config["split_ngram_parts"] = table.0.matrices.len().into();
    }
    set_dtype(&mut config, float);
    let mut files = folder::tokenizer_files(source)?;
    if let Some((outer, tower)) = vision {
        config = nested(outer, config, float);
        files.extend(folder::copies(source, &PROCESSOR_FILES)?);
        stored.extend(tower.into_iter().map(|VisionTensor { name, shape, format, data }| Stored {
            entries: vec![Entry::new(name, container::dtype(format), shape)],
            parts: vec![Part::blob(data)],
        }));
    }
    if let Some(settings) = method.map(|method| method.describe(&tensors, trunk)) {
        config["quantization_config"] = settings;
    }
    files.extend(container::shards(stored));
    files.push(folder::json_file("config.json", &config));
    Ok(files)
}

/// What decides a tensor's type where no rule does.
struct Defaults {
    /// The type of what is not quantized.
    float: Format,
    /// Whether the layout has no place for other quantized tensors.
    only_experts: bool,
    /// If no matrix is made of whole FP8 blocks, avoiding partial ones would leave nothing to quantize.
    has_whole_blocks: bool,
}

impl Defaults {
    fn choose(&self, tensor: &Tensor<'_>, planner: &mut Planner<'_>) -> Result<Format> {
        let Weight { name, stored, is_vector, .. } = tensor.weights[0];
        let is_plain = tensor.kind == Kind::Table || name.contains("embed_tokens") || name == "mtp.fc.weight";
        let may_pack = !is_vector && !is_plain && (tensor.kind.is_experts() || !self.only_experts);
        let is_decay = name.ends_with(".A_log") || name.ends_with(".linear_attn.norm.weight");
        let (wanted, why) = if is_decay && *stored == Format::F32 {
            (Format::F32, Some("it is F32 in the source, as in Qwen's releases"))
        } else if name.ends_with(".e_score_correction_bias") {
            (Format::F32, Some("rounding it would choose other experts"))
        } else if !may_pack || !tensor.is_projection() {
            (self.float, Some("engines load it unquantized"))
        } else if planner.format == Format::Fp8Block && tensor.has_partial_blocks() && self.has_whole_blocks {
            (self.float, Some("it is not made of whole blocks of 128 × 128, which other engines need"))
        } else {
            (planner.format, None)
        };
        let rules = &planner.options.rules;
        let is_asked = |format: &Format| *format == planner.format || rules.iter().any(|rule| rule.format == *format);
        let packed = QUANTIZED.into_iter().filter(|format| may_pack && is_asked(format));
        let allowed = &Vec::from_iter([self.float, Format::Bf16, Format::F16, Format::F32].into_iter().chain(packed));
        let shape = &tensor.planned_shape();
        planner.choose(TypeRequest { name: &tensor.name, weights: &tensor.weights, shape, wanted, why, allowed })
    }
}

/// Says where a layout is sound, but transformers is known not to take it.
fn note_incompatibilities(
    source: &CanonicalModel,
    tensors: &[(Tensor<'_>, Format)],
    method: Option<QuantMethod>,
    planner: &mut Planner<'_>,
) {
    let (title, experts) = (source.schema().title, source.schema().experts);
    let obstacle = |(tensor, format): &(Tensor<'_>, Format)| match (tensor.kind, *format) {
        (_, Format::Fp8Block) if tensor.has_partial_blocks() => Some("partial FP8 blocks".into()),
        (Kind::Table, _) if method == Some(QuantMethod::CompressedTensors) => {
            Some("an n-gram table beside 4-bit tensors".into())
        }
        (Kind::Experts, _) if experts == ExpertStorage::FusedForTransformers => {
            Some(format!("{title}'s experts in a quantized checkpoint"))
        }
        (_, format) if format.is_float() => None,
        (Kind::Fused, _) => Some(format!("{title}'s quantized experts")),
        (Kind::Experts, _) if experts == ExpertStorage::Interleaved => Some(format!("{title}'s experts in this type")),
        (Kind::Experts, Format::Nvfp4) => Some("NVFP4 experts".into()),
        _ => None,
    };
    for what in BTreeSet::from_iter(tensors.iter().filter_map(obstacle)) {
        planner.note(format_args!("transformers does not load {what} correctly"));
    }
}

/// The published config and the vision tower, if the source has one that can be copied.
fn vision(source: &CanonicalModel, planner: &mut Planner<'_>) -> Option<(Value, Vec<VisionTensor>)> {
    let outer = folder::published_config(source).filter(|config| config["vision_config"].is_object())?;
    match source.checkpoint.vision_tower() {
        Ok(tower) if !tower.is_empty() && source.model.architecture.multimodal && outer["text_config"].is_object() => {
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
