//! Lowering: a program's ops as launches of kernels, and the variants that each has.

mod attention;
mod delta;
mod embed;
mod expert_prefetch;
mod flash_prefill;
mod flash_wide;
mod fusion;
pub mod gemm;
mod gemm_tiled;
mod gemv_simt;
mod gemv_tma;
mod head_linear;
mod hyper_connection;
mod indexer;
mod latent_attention;
mod linear;
mod mamba2;
mod moe;
mod ngram;
mod norm;
mod pass;
mod post_norm;
mod sample;
mod softcap;
mod token_indexer;
mod token_shift;
mod variant;
mod vision;
mod work_list;

use spillway_ir::{Candidate, Op, PORTABLE, Result, dispatch};

pub use self::fusion::fusions;
pub use self::pass::Pass;
use self::variant::Variant;
use crate::compile::shared::Ptr;
use crate::driver::Target;
use crate::expert_cache::{ExpertCache, Map};
use crate::runtime::builder::Builder;
use crate::runtime::queue::Queue;
use crate::runtime::step::Step;

/// An op as a GPU runs it.
pub trait GpuOp {
    /// Those that it has besides the portable one, fastest first.
    fn variants(&self, _target: &Target) -> &'static [Variant] {
        &[]
    }

    /// Why only the portable variant takes this shape.
    fn unsuited(&self) -> Option<String> {
        None
    }

    /// Why no variant takes it.
    fn unsupported(&self) -> Option<String> {
        None
    }

    /// Takes its memory and names its kernels. The memory must not depend on the variant.
    fn lower(&self, to: &mut Lowering) -> Launcher;
}

pub fn gpu_op(op: &Op) -> &dyn GpuOp {
    dispatch!(op, |op| op)
}

/// Queues an op's kernels for one step.
pub type Launcher = Box<dyn Fn(&mut Queue, &Step, &mut ExpertCache) -> Result<()> + Send>;

/// What an op is lowered with.
pub struct Lowering<'a, 'b> {
    b: &'a mut Builder<'b>,
    variant: Variant,
    map: &'a Map,
    /// Those that were lowered so far.
    moe_layers: usize,
    last_moe: Option<moe::Predecessor>,
    answers: Ptr<u32>,
    /// The offset in a state slot of the values that ops share.
    shared_state: u64,
}

/// Ways to run an op, fastest first.
pub fn candidates(target: &Target, op: &Op) -> Vec<Candidate> {
    let op = gpu_op(op);
    let faster = op.variants(target).iter().map(|variant| Candidate {
        variant: variant.name(),
        unsuited: variant.unsuited(target).map(String::from).or_else(|| op.unsuited()),
    });
    faster.chain([Candidate { variant: PORTABLE, unsuited: None }]).collect()
}
