//! Kernel fusion: neighbouring ops that run as one.
//!
//! A later op's output may share a buffer with an earlier op's input, so a fused kernel must not write the one before
//! all reads of the other have ended.

use spillway_ir::{Choices, Fusion, KernelKey, Op};

use super::hyper_connection::lower_hyper_pre;
use super::moe::lower_moe;
use super::{Launcher, Lowering, Variant};

pub struct Fused<'a> {
    pub fusion: Fusion,
    /// The variant of the op whose kernels take in the others.
    pub variant: Variant,
    pub lower: Box<dyn Fn(&mut Lowering) -> Launcher + 'a>,
}

/// The kernels that can run the leading ops as one, longest first.
pub fn fusions<'a>(ops: &'a [Op], choices: &Choices) -> Vec<Fused<'a>> {
    let mut found = Vec::new();
    // `main` gives the fusion its format and its variant.
    let mut offer = |name, count: usize, main: &Op, lower| {
        if ops[..count].iter().all(|op| !op.needs_cpu() && Variant::chosen(choices, op).is_fast()) {
            let fusion = Fusion { key: KernelKey { op: name, ..main.key() }, ops: count };
            found.push(Fused { fusion, variant: Variant::chosen(choices, main), lower });
        }
    };
    if let [main @ Op::Moe(moe), Op::Norm(norm), ..] = ops
        && norm.input == moe.out
    {
        offer("experts-norm", 2, main, Box::new(|to: &mut Lowering| lower_moe(to, moe, Some(norm))));
    }
    if let [Op::HyperPost(post), main @ Op::HyperPre(pre), ..] = ops
        && post.gates.is_some()
        && (pre.input, pre.streams) == (post.out, post.streams)
    {
        offer("join-mix", 2, main, Box::new(|to: &mut Lowering| lower_hyper_pre(to, Some(post), pre)));
    }
    found
}
