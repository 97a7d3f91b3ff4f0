//! The architectures, one file each.

pub mod gpt_oss;
pub mod granite_moe;
pub mod llama;
pub mod mistral;
pub mod mixtral;
pub mod qwen2;
pub mod qwen3;
pub mod qwen3_5;
pub mod qwen3_moe;
pub mod qwen4_exp;
