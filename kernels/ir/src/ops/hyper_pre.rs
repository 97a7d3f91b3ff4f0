//! The pre half of a hyper-connection, which mixes the residual streams into a block's input.

use super::expect_streams;
use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Setting, Vector, WeightClass, ensure};

/// Opens a block: with n the stream norm of `input`, `out` is the mean over the streams of
/// `n · sigmoid(up · silu(down · n / streams))`. `out` is bf16.
#[derive(Debug, Clone)]
pub struct HyperPre {
    pub input: Buf,
    pub streams: usize,
    pub norm: Vector,
    pub eps: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// A row for each stream, if the op has `gates`.
    pub gate_weights: Option<Vector>,
    /// The f32 buffer that gets `2 · sigmoid(gate_weights · n / streams)`.
    pub gates: Option<Buf>,
    pub out: Buf,
}

impl HyperPre {
    /// That of one stream.
    pub fn width(&self) -> usize {
        self.norm.len() / self.streams
    }
}

impl Operator for HyperPre {
    fn name(&self) -> &'static str {
        "mix"
    }

    fn check(&self) -> Result<()> {
        expect_streams(&self.norm, self.streams)?;
        let (all, rank) = (self.norm.len(), self.down.rows);
        let fits = (self.down.cols, self.up.rows, self.up.cols) == (all, all, rank);
        ensure!(fits, "down and up must take {all} values to {rank} and back");
        let wanted = self.gates.map(|_| self.streams * all);
        ensure!(self.gate_weights.as_ref().map(|weights| weights.len()) == wanted, "each gate needs {all} weights");
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.norm.len();
        out: Write, Bf16, op.width();
        gates: Write, F32, op.streams;
    }

    matrices!(|down, up| WeightClass::HyperConnections.of([down, up]));

    fn vectors(&self) -> Vec<&Vector> {
        [&self.norm].into_iter().chain(&self.gate_weights).collect()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::eps(self.eps)]
    }

    fn tolerance(&self) -> f64 {
        // The normalized streams, the weights, and what follows each matmul are rounded.
        1.2e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // Trained weights may drive the sigmoids so hard that rounding a right input fails.
        let (formats, shape) = ([self.down.format, self.up.format], [self.streams, self.width(), self.down.rows]);
        let mut seeded = Noise::new(2).hyper_pre(formats, shape, self.gates.is_some());
        (seeded.down.placement, seeded.up.placement) = (self.down.placement, self.up.placement);
        *self = Self { input: self.input, eps: self.eps, gates: self.gates, out: self.out, ..seeded };
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        vec![("cell", noise.hyper_pre([format; 2], [2, 128, format.block_cols().max(64)], true))]
    }
}

impl Noise {
    pub fn hyper_pre(&mut self, [down, up]: [Format; 2], [streams, width, rank]: [usize; 3], gated: bool) -> HyperPre {
        let all = streams * width;
        HyperPre {
            input: Buf::UNSET,
            streams,
            // The matmuls' outputs are divided by the streams, and would otherwise hardly move the sigmoids.
            norm: self.vector(all, 1.5 * streams as f32, 1.0),
            eps: 1e-6,
            down: self.matrix(down, rank, all),
            up: self.matrix(up, all, rank),
            gate_weights: gated.then(|| self.vector(streams * all, 0.0, 0.5 / (all as f32).sqrt())),
            gates: gated.then_some(Buf::UNSET),
            out: Buf::UNSET,
        }
    }
}
