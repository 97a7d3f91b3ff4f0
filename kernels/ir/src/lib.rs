//! The operations, weight formats and traits that every back end shares.
//!
//! A model describes its forward pass once, as a [`Program`] of coarse [`Op`]s. A [`Device`] loads the program and
//! returns a [`Backend`], which runs it over ragged [`Batch`]es.

mod batch;
mod blob;
mod blocks;
mod device;
mod error;
mod format;
mod home;
mod layout;
mod op;
mod program;
mod random;
mod shaping;
mod streams;

pub use batch::{
    Batch, MAX_TOP_LOGPROBS, MAX_VERIFIED_ROWS, PAGE_TOKENS, Pick, Picked, SHORT_ROWS, Sampling, Sequence, Snapshot,
    Token, gumbel,
};
pub use blob::Blob;
pub use blocks::{GROUP_COLS, codebooks};
pub use device::{
    Backend, Bandwidths, Candidate, Choices, Device, DeviceInfo, FUSED, KernelKey, KernelTime, PORTABLE, Progress,
    Stats,
};
pub use error::{Error, Result};
pub use format::{FP8_BLOCK, Format, Matrix, MatrixView, e4m3};
pub use home::Home;
pub use layout::{ExpertSettings, Footprint, Layout, Place, Strategy, Use};
pub use op::{
    Activation, Attention, Carry, Embed, Feed, GatedDelta, Indexer, Linear, Mlp, Moe, Norm, Op, Sample, SharedExpert,
    Vector,
};
pub use program::{Buf, Buffer, Precision, Program, Role};
pub use random::bell;
pub use shaping::{MAX_NUDGED, Nudge, Shaping};
pub use streams::{Join, Mix, Ngram, NgramGate, StreamLinear};
