//! The coverage matrix of formats and ops that every device must fill.

use std::collections::BTreeSet;

use spillway_ir::Format::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, Nvfp4Half, Tq1_0, Tq2_0, Tq3_1S};
use spillway_ir::{Device, Format, KernelKey, Noise, Op, PORTABLE};

use super::cases::Case;
use crate::selection::kernel_name;

/// The formats for which portable kernels are enough.
const RARE: [Format; 11] = [Nvfp4Half, Iq3S, Iq3Xxs, Iq2S, Iq2Xs, Iq2Xxs, Iq1M, Iq1S, Tq1_0, Tq2_0, Tq3_1S];

/// A kernel that must exist and does not.
pub struct Gap {
    pub kernel: String,
    pub variant: &'static str,
    pub case: &'static str,
    pub reason: &'static str,
}

/// A device needs a portable kernel for every case. If it has a faster one for an operation on any format, it needs one
/// for all but the rare formats.
pub fn gaps(device: &dyn Device, cases: &[Case]) -> Vec<Gap> {
    let (family, mut gaps) = (device.info().family, Vec::new());
    let mut report = |key: &KernelKey, variant, case, reason| {
        gaps.push(Gap { kernel: kernel_name(family, key, variant), variant, case, reason });
    };
    let (mut covered, mut tuned) = (BTreeSet::new(), BTreeSet::new());
    for case in cases {
        let [op] = &case.program.ops[..] else { continue };
        let suited = device.candidates(op).into_iter().filter(|candidate| candidate.unsuited.is_none());
        let (portable, faster): (Vec<_>, Vec<_>) = suited.partition(|candidate| candidate.variant == PORTABLE);
        if portable.is_empty() {
            report(&op.key(), PORTABLE, case.name, "no portable kernel takes this case");
        }
        tuned.extend(faster.first().map(|_| op.key()));
        covered.insert(op.key());
    }
    let examples = Op::examples(&mut Noise::new(1), Format::F32).into_iter().map(|(_, op)| op);
    let with_matrices = BTreeSet::from_iter(examples.filter(|op| !op.own_matrices().is_empty()).map(|op| op.name()));
    for (op, format) in with_matrices.into_iter().flat_map(|op| Format::ALL.iter().map(move |format| (op, format))) {
        let key = KernelKey { op, format: format.name().into() };
        if !covered.contains(&key) {
            report(&key, PORTABLE, "cell", "the suite has no case for it");
        } else if !RARE.contains(format) && !tuned.contains(&key) && tuned.iter().any(|other| other.op == op) {
            report(&key, "tuned", "cell", "other formats have a faster kernel than the portable one, but not this");
        }
    }
    gaps
}
