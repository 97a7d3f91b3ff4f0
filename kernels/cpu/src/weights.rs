//! A program's weights, which are read in place.

use std::collections::HashMap;

use spillway_backend::{Matrix, Mlp, Op, Program, Progress, Result};

const PAGE_BYTES: usize = 4096;

/// Every matrix, a tied one only once, with whether it belongs to a routed expert.
pub fn matrices(program: &Program) -> Vec<(&Matrix, bool)> {
    let dense = program.ops.iter().flat_map(Op::dense_matrices).map(|matrix| (matrix, false));
    let routed = program.moes().flat_map(|moe| &moe.experts).flat_map(Mlp::matrices).map(|matrix| (matrix, true));
    let mut seen = HashMap::new();
    dense.chain(routed).filter(|(matrix, _)| seen.insert(matrix.data.bytes().as_ptr_range(), ()).is_none()).collect()
}

/// Brings every page into memory, so that the first request does not wait for the disk.
pub fn load(program: &Program, progress: Progress<'_>) -> Result<()> {
    let matrices = matrices(program);
    let (mut done, total) = (0, matrices.iter().map(|(matrix, _)| matrix.data.len() as u64).sum());
    for (matrix, _) in matrices {
        std::hint::black_box(matrix.data.bytes().iter().step_by(PAGE_BYTES).fold(0, |all, byte| all ^ byte));
        done += matrix.data.len() as u64;
        progress(done, total);
    }
    Ok(())
}
