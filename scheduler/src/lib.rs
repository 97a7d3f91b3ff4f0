//! Spillway's scheduler: the waiting queue, admission, preemption and routing for continuous batching.
//!
//! [`core`] makes every decision, from counts and hashes alone. `rpc` holds the tokens and speaks gRPC. `election`
//! picks one leader among several schedulers.
//!
//! Unlike vLLM's scheduler, it is outside the step loop. Each worker steps its running batch by itself, and the
//! scheduler adds and removes requests between steps.
//!
//! | Technique | Where |
//! |---|---|
//! | Continuous batching | `core/pool/mod.rs`, and `worker.proto` for the protocol |
//! | Chunked prefill | `Pool::register` sets a worker's token budget, and the worker cuts prompts to it |
//! | Admission control | `core/pool/admission.rs`; `core/worker.rs` counts slots and KV pages |
//! | Preemption, by recomputation | `core/pool/preemption.rs` |
//! | Prefix-aware routing | `core/replica_set.rs` |
//! | Fair share between tenants | `core/queue.rs` for the order, `core/pool/preemption.rs` for slots and pages |
//! | Poison requests | `core/request.rs` |
//! | Pipeline-parallel groups | `core/groups.rs`, `rpc/groups.rs` |

mod config;
pub mod core;
#[cfg(feature = "kubernetes")]
pub mod election;
mod rpc;

pub use config::Config;
pub use rpc::{Error, run, run_as_leader};
