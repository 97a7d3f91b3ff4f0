//! Qwen3-VL's language models: Qwen3 and Qwen3-MoE with M-RoPE.

use spillway_checkpoint::{ExpertStorage, GgufSchema, Schema};

use super::qwen3::QWEN3;
use super::qwen3_moe::QWEN3_MOE;
use crate::Architecture;

pub const QWEN3_VL: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_vl",
        title: "Qwen3-VL",
        gguf: GgufSchema::named("qwen3vl"),
        ftw: None,
        ..QWEN3.schema
    },
    class: "Qwen3VLForConditionalGeneration",
    multimodal: true,
    mrope: true,
    ..QWEN3
};

pub const QWEN3_VL_MOE: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_vl_moe",
        title: "Qwen3-VL-MoE",
        // Its router always normalizes.
        derive: |config| Ok(config.with("norm_topk_prob", true)),
        experts: ExpertStorage::FusedEitherWay,
        gguf: GgufSchema::named("qwen3vlmoe"),
        ftw: None,
        ..QWEN3_MOE.schema
    },
    class: "Qwen3VLMoeForConditionalGeneration",
    multimodal: true,
    mrope: true,
    ..QWEN3_MOE
};
