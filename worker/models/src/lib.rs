//! Model architectures, written once for every back end.
//!
//! Each architecture is one file that reads its settings and wires the blocks of `builder` into layers.

mod attention;
mod builder;
mod delta;
mod draft;
mod feed;
mod gpt_oss;
mod granite_moe;
mod indexer;
mod llama;
mod mistral;
mod mixtral;
mod model;
mod ngram;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen4_exp;
mod rope;
mod streams;
mod window;

pub use model::Model;
