//! The blocks that architectures share. Each reads its part of the config, and appends its ops to a layer.

pub mod attention;
pub mod ffn;
pub mod gated_delta;
pub mod hyper_connection;
pub mod indexer;
pub mod mamba2;
pub mod mla;
pub mod mtp;
pub mod ngram;
pub mod rope;
pub mod sandwich;
pub mod sliding_window;
