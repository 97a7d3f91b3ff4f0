//! The post half of a hyper-connection, which adds a block's output to the residual streams.

use crate::{Buf, Precision, Program, Result, ensure};

/// Closes a block: it adds `gates[c] · input` to each stream c of `out`, or without gates sets every stream to `input`.
/// It leaves zeros in `input`, for the next block to add to. All three buffers are f32.
#[derive(Debug, Clone)]
pub struct HyperPost {
    pub input: Buf,
    /// That of one stream.
    pub width: usize,
    pub streams: usize,
    pub gates: Option<Buf>,
    pub out: Buf,
}

impl HyperPost {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let apart = self.input != self.out && self.gates.is_none_or(|gates| gates != self.input && gates != self.out);
        ensure!(apart, "the result, the gates and the streams must be different buffers");
        if let Some(gates) = self.gates {
            program.expect(gates, self.streams, Precision::F32)?;
        }
        program.expect(self.input, self.width, Precision::F32)?;
        program.expect(self.out, self.streams * self.width, Precision::F32)
    }
}
