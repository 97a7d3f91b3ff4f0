//! Logs, metrics and traces for Spillway's roles.
//!
//! A role records through the `metrics` and `tracing` macros, with the names in [`metric`] and the span that
//! [`request_span`] makes. Both do nothing until the binary has set them up.

pub mod log;
mod merge;
pub mod metric;
mod monitor;
pub mod output;
mod recorder;
mod span;
mod traces;

pub use monitor::{Monitor, Readiness, Sibling};
pub use recorder::{metrics_service, record_metrics};
pub use span::{mark_failed, request_span, traceparent};
pub use traces::{Collector, Traces};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Gateway,
    Scheduler,
    Worker,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Scheduler => "scheduler",
            Self::Worker => "worker",
        }
    }
}
