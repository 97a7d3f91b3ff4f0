//! The GPU back end's [`Driver`](spillway_gpu::driver::Driver) for AMD cards, on ROCm 6 or 7.
//!
//! It is a crate of its own so that testing it, which needs ROCm, builds nothing else a second time.
#![cfg(feature = "runtime")]

mod call;
mod discover;
mod driver;
pub mod vram;

pub use self::discover::{device_count, open, version};
