//! The architectures, one file each.

use spillway_checkpoint::Schema;

use crate::Architecture;

/// Declares each module, and lists its descriptors. `cargo fmt` does not look inside: run `rustfmt` on this folder.
macro_rules! register {
    ($($module:ident: $($name:ident),+;)+) => {
        $(mod $module;)+
        pub static ALL: &[Architecture] = &[$($($module::$name),+),+];
        pub static SCHEMAS: &[&Schema] = &[$($(&$module::$name.schema),+),+];
    };
}

register! {
    llama: LLAMA;
    granite_moe: GRANITE_MOE;
    gpt_oss: GPT_OSS;
    glm4_moe: GLM4_MOE;
    deepseek_v3: DEEPSEEK_V3, KIMI_K2, GLM4_MOE_LITE;
    deepseek_v32: DEEPSEEK_V32, GLM_MOE_DSA;
    flint: FLINT;
    gemma4: GEMMA4, GEMMA4_UNIFIED;
    minimax_m2: MINIMAX_M2;
    minimax_m3: MINIMAX_M3;
    mistral: MISTRAL, MINISTRAL, MINISTRAL3;
    mixtral: MIXTRAL;
    muse_glimmer: MUSE_GLIMMER;
    nemotron_h: NEMOTRON_H;
    qwen2: QWEN2;
    qwen3: QWEN3;
    qwen3_moe: QWEN3_MOE;
    qwen3_vl: QWEN3_VL, QWEN3_VL_MOE;
    qwen3_next: QWEN3_NEXT;
    qwen3_5: QWEN3_5, QWEN3_5_MOE;
    qwen4_exp: QWEN4_EXP, QWEN4_MOE;
}
