//! A 4-bit copy of the LM head for the MTP head's drafts.
//!
//! The LM head is most of what a draft reads. The model verifies each draft with the real one, so the copy changes no
//! reply. Unlike a pruned vocabulary, it serves every script alike.

use spillway_convert::encode;
use spillway_ir::{Blob, Format, Matrix, Op, Program, Role, Sample};

const FORMAT: Format = Format::Q4_0;
/// A smaller LM head is read in about the time of a few kernel launches.
const MIN_BYTES: usize = 32 << 20;

/// The program with such a copy, if its drafts share an LM head that is large and has at least 8 bits a weight.
pub fn with_draft_lm_head(program: &Program) -> Option<Program> {
    let (sample, last) = (program.sampler()?, program.ops.len() - 1);
    let Matrix { rows, cols, ref data, placement, .. } = sample.head;
    let pays = data.len() >= MIN_BYTES.max(rows * cols) && placement.is_none();
    if !(pays && program.has_draft_head() && program.role(last) == Role::Both) {
        return None;
    }
    let mut program = program.clone();
    program.ops.insert(last, Op::Sample(Sample { head: quantized(&sample.head)?, ..sample.clone() }));
    program.roles.splice(last.., [Role::Draft, Role::Target]);
    Some(program)
}

/// Its rows are quantized as they are loaded.
fn quantized(matrix: &Matrix) -> Option<Matrix> {
    let (rows, cols, source) = (matrix.rows, matrix.cols, matrix.clone());
    let row_bytes = FORMAT.row_bytes(cols);
    let data = Blob::derived(rows, row_bytes, move |first, out| {
        let mut values = vec![0.0; cols];
        for (row, out) in (first..).zip(out.chunks_mut(row_bytes)) {
            source.read_row(row, &mut values)?;
            encode::blocks(FORMAT, &values, out);
        }
        Ok(())
    });
    Some(Matrix::new(FORMAT, rows, cols, data, [].into()).ok()?.named("the drafts' copy of lm_head.weight"))
}
