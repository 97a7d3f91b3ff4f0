//! Embedding models and rerankers of the BERT family, as sentence-transformers runs them, on the CPU.
//!
//! `spillway serve` runs each in a process of its own, which the gateway calls directly. With no KV cache and no steps,
//! there is nothing for the scheduler to decide.

mod inputs;
mod model;
mod service;
mod settings;
mod weights;

pub use service::run;
pub use settings::{Settings, is_trained_for_it, task_of};
