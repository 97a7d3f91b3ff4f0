//! The `quantization_config` that tells other engines which modules are quantized, and how.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use spillway_ir::{FP8_BLOCK, Format};

use super::names::{EACH, Kind, NESTED, Tensor};

/// Whose conventions a folder follows.
#[derive(Clone, Copy, PartialEq)]
pub enum QuantMethod {
    /// DeepSeek's and Qwen's.
    Fp8,
    /// OpenAI's, for MXFP4 experts.
    Mxfp4,
    CompressedTensors,
}

impl QuantMethod {
    /// `None` if nothing is quantized.
    pub fn of(tensors: &[(Tensor<'_>, Format)]) -> Option<Self> {
        let quantized = || tensors.iter().filter(|(_, format)| !format.is_float());
        Some(match quantized().next()? {
            (tensor, _) if tensor.kind == Kind::Interleaved => Self::Mxfp4,
            _ if quantized().all(|(_, format)| *format == Format::Fp8Block) => Self::Fp8,
            _ => Self::CompressedTensors,
        })
    }

    pub fn describe(self, tensors: &[(Tensor<'_>, Format)], trunk: &str) -> Value {
        let matrices = || tensors.iter().filter(|(tensor, _)| !tensor.weights[0].is_vector);
        let modules = |is_meant: &dyn Fn(Format) -> bool| {
            let meant = matrices().filter(|(_, format)| is_meant(*format));
            BTreeSet::from_iter(meant.map(|(tensor, _)| self.module(tensor)))
        };
        let mut plain = modules(&Format::is_float);
        // A tied head has no tensor, but is a module.
        plain.extend(matrices().all(|(tensor, _)| tensor.name != "lm_head.weight").then(|| "lm_head".into()));
        let vision = if self == Self::CompressedTensors { r"re:.*visual\..*" } else { "model.visual" };
        plain.extend((trunk == NESTED).then(|| vision.into()));
        match self {
            Self::Fp8 => json!({
                "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                "weight_block_size": [FP8_BLOCK, FP8_BLOCK], "modules_to_not_convert": plain,
            }),
            Self::Mxfp4 => json!({"quant_method": "mxfp4", "modules_to_not_convert": plain}),
            Self::CompressedTensors => {
                let formats = BTreeSet::from_iter(matrices().map(|(_, format)| *format).filter(|it| !it.is_float()));
                let groups = formats.iter().enumerate().map(|(index, &format)| {
                    let targets =
                        if formats.len() == 1 { ["Linear".into()].into() } else { modules(&|it| it == format) };
                    let (name, weights) = scheme(format);
                    (format!("group_{index}"), json!({"format": name, "targets": targets, "weights": weights}))
                });
                let only = formats.first().filter(|_| formats.len() == 1);
                json!({
                    "quant_method": "compressed-tensors", "quantization_status": "compressed",
                    "format": only.map_or("mixed-precision", |&format| scheme(format).0),
                    "config_groups": Map::from_iter(groups), "ignore": plain,
                })
            }
        }
    }

    /// What the method's lists call a tensor's module, or those of all its experts.
    fn module(self, tensor: &Tensor<'_>) -> String {
        let module = tensor.name.trim_end_matches(".weight");
        match (self, module.split_once(EACH)) {
            (Self::CompressedTensors, each) if each.is_some() || module.starts_with(NESTED) => {
                // An engine that loads the language model alone, or nests it otherwise, has another start to its names.
                let pattern = module.strip_prefix(NESTED).map_or(module.into(), |rest| format!("model.{rest}"));
                let any_start = if module.starts_with(NESTED) { ".*" } else { "" };
                format!("re:{any_start}{}$", pattern.replace('.', r"\.").replace(EACH, r"\d+"))
            }
            (_, Some((start, _))) => start.rsplit_once('.').map_or(start, |(module, _)| module).into(),
            (Self::Mxfp4, None) if tensor.kind == Kind::Interleaved => {
                module.rsplit_once('.').unwrap_or_default().0.into()
            }
            (_, None) => module.into(),
        }
    }
}

/// compressed-tensors' name for a format, and its description of the weights.
fn scheme(format: Format) -> (&'static str, Value) {
    let (name, mut weights) = match format {
        Format::Nvfp4 => (
            "nvfp4-pack-quantized",
            json!({"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}),
        ),
        Format::Mxfp4 => (
            "mxfp4-pack-quantized",
            json!({"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
        ),
        _ => {
            ("float-quantized", json!({"num_bits": 8, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}))
        }
    };
    (weights["type"], weights["symmetric"], weights["dynamic"]) = ("float".into(), true.into(), false.into());
    (name, weights)
}
