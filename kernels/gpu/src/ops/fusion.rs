//! Kernel fusion: neighbouring ops that run as one.
//!
//! A later op's output may share a buffer with an earlier op's input, so a fused kernel must not write the one before
//! all reads of the other have ended.

use spillway_ir::{Choices, KernelKey, Op};

use super::hyper_connection::lower_hyper_pre;
use super::moe::lower_moe;
use super::{Launcher, Lowering, Variant};

pub struct Fusion<'a> {
    pub key: KernelKey,
    /// The variant of the op whose kernels take in the others.
    pub variant: Variant,
    pub lower: Box<dyn Fn(&mut Lowering) -> Launcher + 'a>,
}

/// The kernel that can run these ops as one.
pub fn fusion<'a>(ops: [&'a Op; 2], choices: &Choices) -> Option<Fusion<'a>> {
    let fusion = |name, main: &Op, lower| {
        let fits = ops.iter().all(|op| !op.needs_cpu() && Variant::chosen(choices, op).is_fast());
        fits.then(|| Fusion {
            key: KernelKey { op: name, ..main.key() },
            variant: Variant::chosen(choices, main),
            lower,
        })
    };
    match ops {
        [Op::Moe(moe), Op::Norm(norm)] if norm.input == moe.out => {
            fusion("experts-norm", ops[0], Box::new(|to: &mut Lowering| lower_moe(to, moe, Some(norm))))
        }
        [Op::HyperPost(post), Op::HyperPre(pre)]
            if post.gates.is_some() && (pre.input, pre.streams) == (post.out, post.streams) =>
        {
            fusion("join-mix", ops[1], Box::new(|to: &mut Lowering| lower_hyper_pre(to, Some(post), pre)))
        }
        _ => None,
    }
}
