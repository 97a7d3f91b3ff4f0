//! Logs, metrics and traces for Spillway's roles.
//!
//! A role records through the `metrics` and `tracing` macros, with the names in [`metric`] and the span that
//! [`request_span`] makes. Both do nothing until the binary has set them up.

pub mod metric;
mod span;

pub use span::{mark_failed, request_span, traceparent};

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
