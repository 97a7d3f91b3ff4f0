//! The intermediate representation (IR): the ops, weight formats and traits that every back end shares.
//!
//! A model describes its forward pass once, as a [`Program`] of coarse [`Op`]s. A [`Device`] loads the program and
//! returns a [`Backend`], which runs it over ragged [`Batch`]es.

mod batch;
mod blob;
mod blocks;
mod cache_block;
mod config;
mod device;
mod direct_read;
mod error;
mod format;
mod images;
mod kv_cache;
mod liveness;
mod logits;
mod operator;
mod ops;
mod placement;
mod program;
mod random;
mod tower;

pub use batch::{
    Batch, MAX_GRAPHED_DRAFT_ROWS, MAX_TOP_LOGPROBS, MAX_VERIFIED_ROWS, PAGE_TOKENS, PageIds, SHORT_ROWS,
    SampleRequest, SampledToken, Sampling, Sequence, Snapshot, Token, WindowTable, gumbel,
};
pub use blob::Blob;
pub use blocks::{GROUP_COLS, Int4Group, codebooks};
pub use cache_block::{CacheBlock, CachePool};
pub use config::{BackendConfig, ExpertSettings, Footprint, Place, Strategy, Use, UseKind, pages_behind};
pub use device::{
    Backend, Bandwidths, Candidate, Choices, Device, DeviceInfo, FUSED, Fusion, KernelKey, KernelTime, PORTABLE,
    Progress, Stats,
};
pub use direct_read::{DIRECT_READ_BYTES, FileNote, drop_from_file_cache, with_direct_reads};
pub use error::{Error, Result};
pub use format::{FP8_BLOCK, Format, MAX_MXFP8_SCALE, Matrix, MatrixView, e4m3, to_e4m3};
pub use images::ImageSpan;
pub use kv_cache::{CacheDtype, CacheKind, CacheSpec};
pub use logits::{LogitAdjustment, LogitsProcessing, MAX_ADJUSTED_LOGIT};
pub use operator::{Access, Classed, Operand, Operator, Setting, Shape, State, WeightClass};
pub use ops::*;
pub use placement::Placement;
pub use program::{Buf, Buffer, Precision, Program, Role};
pub use random::{Noise, bell};
pub use tower::{PassKind, PositionTable, Tile, Tower, TowerPass};
