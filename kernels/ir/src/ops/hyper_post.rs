//! The post half of a hyper-connection, which adds a block's output to the residual streams.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator};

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

impl Operator for HyperPost {
    fn name(&self) -> &'static str {
        "join"
    }

    operands! { |op|
        input: Drain, F32, op.width;
        gates: Read, F32, op.streams;
        out: if op.gates.is_some() { Accumulate } else { Write }, F32, op.streams * op.width;
    }

    fn tolerance(&self) -> f64 {
        5e-4
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![
            ("odd", noise.hyper_post(3, 67, true)),
            ("tiled", noise.hyper_post(4, 1280, true)),
            ("start", noise.hyper_post(4, 128, false)),
        ]
    }
}

impl Noise {
    pub fn hyper_post(&self, streams: usize, width: usize, gated: bool) -> HyperPost {
        HyperPost { input: Buf::UNSET, width, streams, gates: gated.then_some(Buf::UNSET), out: Buf::UNSET }
    }
}
