//! The CPU back end, and the experts that the CPU computes for a GPU.
//!
//! Kernels are written once, over an instruction set (`simd`) and a weight format (`formats`). Activations and sums are
//! f32, but for the common block formats, whose kernels (`integer`) round activations to 16-bit integers. A row's
//! result depends on the instruction set, but not on the rest of the batch or the number of threads. The exception is
//! `bf16_matmul`, which only [`ExpertRunner`] uses: it rounds activations to bf16, and picks a kernel by the number of
//! an expert's tokens.

#[cfg(target_endian = "big")]
compile_error!("weights are read in place, which takes a little-endian processor");

mod backend;
#[cfg(target_arch = "x86_64")]
mod bandwidth;
#[cfg(target_arch = "x86_64")]
mod bf16_matmul;
mod blocks;
mod cores;
mod decoded;
mod device;
mod encoder;
mod expert_tier;
mod experts;
mod formats;
#[cfg_attr(not(target_arch = "x86_64"), path = "integer/absent.rs")]
mod integer;
mod math;
mod matmul;
mod memory;
mod op_runner;
mod ops;
mod pool;
mod probe;
mod runner;
mod simd;
mod tiered;
mod tower;
mod weights;

pub use blocks::BlockParts;
pub use cores::{CoreShare, divide_cores, pin, usable_cores};
pub use device::CpuDevice;
pub use encoder::{Affine, EncoderLayer, EncoderRunner, EncoderWeights, LayerNorm};
pub use expert_tier::{ExpertTier, Misses, Slot, Tables, TierClass, TierLayer, TierLayout};
pub use experts::{ExpertTask, with_fetched};
pub use memory::advise_for_weights;
pub use op_runner::OpRunner;
pub use runner::ExpertRunner;
