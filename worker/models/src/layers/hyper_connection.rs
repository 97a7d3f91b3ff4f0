//! Hyper-connections: several residual streams, which are mixed before each block (pre) and take its result through gates (post).

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Buf, HyperPost, HyperPre, Op, Precision, Program};

use crate::Model;
use crate::builder::Layer;

#[derive(Clone, Copy)]
pub struct HyperConnections {
    pub count: usize,
    rank: usize,
}

impl HyperConnections {
    /// Where a block leaves its result. This and the gates follow [`Model::HIDDEN`], which holds the streams.
    pub const RESULT: Buf = Buf(1);
    pub const GATES: Buf = Buf(2);
    /// The module that mixes the streams for the output head.
    pub const FINAL_MODULE: &str = "hyper_connection_mixer";

    pub fn read(config: &Settings) -> Result<Self> {
        let count = config.size("hc_count", None)?;
        if count == 1 {
            return Err(config.refuse("hc_count", "there must be at least 2 streams"));
        }
        Ok(Self { count, rank: config.size("hc_lowrank", None)? })
    }

    /// Gives an empty program the streams, the result and the gates.
    pub fn declare(self, program: &mut Program, hidden: usize) {
        [self.count * hidden, hidden, self.count]
            .into_iter()
            .for_each(|width| _ = program.buffer(width, Precision::F32));
    }

    /// Appends a module's mix into `out`. With `gated` it opens a block, which [`Self::post`] then closes.
    pub fn pre(self, layer: &mut Layer<'_>, module: &str, gated: bool, out: Buf) -> Result<()> {
        let (all, name) = (self.count * layer.hidden, |leaf: &str| format!("{module}.{leaf}.weight"));
        let checkpoint = layer.checkpoint;
        let gate_weights = gated.then(|| checkpoint.decoded(&name("block_inject_weight"), self.count, all));
        layer.push(Op::HyperPre(HyperPre {
            input: Model::HIDDEN,
            streams: self.count,
            norm: layer.norm_weight(&name("hc_norm"), all)?,
            eps: layer.eps,
            down: checkpoint.matrix(&name("input_mix_weight_down"), self.rank, all)?,
            up: checkpoint.matrix(&name("input_mix_weight_up"), all, self.rank)?,
            gate_weights: gate_weights.transpose()?,
            gates: gated.then_some(Self::GATES),
            out,
        }));
        Ok(())
    }

    /// Adds the result to the streams by their gates, or without `gated` starts every stream as the result.
    pub fn post(self, layer: &mut Layer<'_>, gated: bool) {
        let (width, gates) = (layer.hidden, gated.then_some(Self::GATES));
        layer.push(Op::HyperPost(HyperPost {
            input: Self::RESULT,
            width,
            streams: self.count,
            gates,
            out: Model::HIDDEN,
        }));
    }
}
