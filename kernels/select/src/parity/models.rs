//! Small whole models, for what only shows between ops: fusion, reused buffers, last-token slots and steps in flight.

use half::bf16;
use spillway_ir::Precision::{Bf16, F32};
use spillway_ir::{
    Attention, Buf, Cast, Embed, Ffn, Format, GatedDelta, HyperPost, HyperPre, Linear, Mamba2, Matrix, Mlp, Moe, Ngram,
    NgramGate, Noise, Norm, Op, PostNorm, Program, Router, Sample, SharedExpert,
};

const IDS: usize = 160;
const STREAMS: usize = 4;
/// Routers read only this many leading dimensions, which the embedding sets far apart and no layer writes. Rounding
/// thus never changes a token's experts, and every row can be held to the tolerance.
const EXPERTS: usize = 8;

/// A Gated DeltaNet layer and an attention layer, both with routed experts.
pub fn hybrid(format: Format) -> Program {
    let heads = format.block_cols().max(128) / 64;
    let mut model = Model::new(64 * heads, format);
    model.gated_delta([1, heads, 64, 64]);
    model.moe(true);
    model.attention([heads, 1, 64, 16], true);
    model.moe(false);
    model.finish()
}

/// Two dense attention layers in widths that suit no tile.
pub fn dense(format: Format) -> Program {
    let mut model = Model::new(72, format);
    for _ in 0..2 {
        model.attention([3, 1, 16, 16], false);
        model.ffn(88);
    }
    model.finish()
}

/// Mamba2, latent experts, and attention and an FFN whose results are normalized. The experts and the FFN add to
/// buffers that an earlier op has drained.
pub fn drained(format: Format) -> Program {
    let mut model = Model::new(128, format);
    let op = model.noise.mamba2([2, 32, 1, 32], 4);
    model.mixer(&[(format, op.input_width())], op.width(), |input, out| Op::Mamba2(Mamba2 { input, out, ..op }));
    model.latent_moe(64);
    let result = model.program.buffer(model.hidden, F32);
    model.attention([2, 1, 64, 16], false);
    model.post_norm(result);
    model.ffn(128);
    model.post_norm(result);
    model.finish()
}

/// Hyper-connections around sparse attention and an FFN, with an n-gram embedding between them. The indexer keeps every
/// group, as rounding before it could change its choice.
pub fn streams(format: Format) -> Program {
    let mut model = Model::new(128, format);
    let (streams, gates) = (model.program.buffer(STREAMS * model.hidden, F32), model.program.buffer(STREAMS, F32));
    model.streams = Some((streams, gates));
    let op = model.noise.sparse([2, 1, 64, 16], [2, 32, 4, 64]);
    model.mixer(&[(format, op.input_width())], 128, |input, out| Op::Attention(Attention { input, out, ..op }));
    model.ngram(streams);
    model.ffn(128);
    model.finish()
}

struct Model {
    program: Program,
    noise: Noise,
    format: Format,
    hidden: usize,
    residual: Buf,
    normed: Buf,
    /// With hyper-connections, the streams and their gates. Blocks then leave their results in `residual`.
    streams: Option<(Buf, Buf)>,
}

impl Model {
    fn new(hidden: usize, format: Format) -> Self {
        let (mut program, mut noise) = (Program::default(), Noise::new(3));
        let (residual, normed) = (program.buffer(hidden, F32), program.buffer(hidden, Bf16));
        let mut values = Vec::new();
        for _ in 0..IDS {
            values.extend(noise.shuffled(EXPERTS).into_iter().map(|rank| 0.25 * rank as f32 - 1.0));
            values.extend(noise.vector(hidden - EXPERTS, 0.0, 0.7).iter());
        }
        program.ops.push(Op::Embed(Embed { table: bf16_matrix(IDS, hidden, values), scale: 1.5, out: residual }));
        Self { program, noise, format, hidden, residual, normed, streams: None }
    }

    /// Has the last block's result join the streams, unless it has.
    fn hyper_post(&mut self) {
        let (Some((out, gates)), Some(last)) = (self.streams, self.program.ops.last()) else { return };
        if !matches!(last, Op::NgramGate(_)) {
            let gates = (!matches!(last, Op::Embed(_))).then_some(gates);
            self.program.ops.push(Op::HyperPost(HyperPost {
                input: self.residual,
                width: self.hidden,
                streams: STREAMS,
                gates,
                out,
            }));
        }
    }

    fn ngram(&mut self, streams: Buf) {
        self.hyper_post();
        let (lookup, gate) =
            (self.noise.ngram(self.format, [3, 2, 32]), self.noise.ngram_gate([STREAMS, self.hidden, 4, 3]));
        let rows = gate.channels() + self.hidden;
        let (found, wide) = (self.program.buffer(lookup.width(), Bf16), self.program.buffer(rows, F32));
        let linear = Linear {
            input: found,
            out: wide,
            ..self.noise.linear(&[(self.format, rows)], lookup.width(), false, None)
        };
        self.program.ops.extend([
            Op::Ngram(Ngram { out: found, ..lookup }),
            Op::Linear(linear),
            Op::NgramGate(NgramGate { input: wide, out: streams, ..gate }),
        ]);
    }

    fn norm(&mut self) -> Buf {
        if let Some((input, to)) = self.streams {
            self.hyper_post();
            let op = self.noise.hyper_pre([self.format; 2], [STREAMS, self.hidden, 64], true);
            let (norm, gates) = (self.noise.vector(op.norm.len(), 2.0, 0.4), Some(to));
            self.program.ops.push(Op::HyperPre(HyperPre { input, norm, gates, out: self.normed, ..op }));
            return self.normed;
        }
        let weight = [&[1.0; EXPERTS][..], &self.noise.vector(self.hidden - EXPERTS, 1.0, 0.2)].concat().into();
        self.program.ops.push(Op::Norm(Norm { input: self.residual, weight, eps: 1e-6, out: self.normed }));
        self.normed
    }

    /// Puts a mixer between its projections.
    fn mixer(&mut self, parts: &[(Format, usize)], width: usize, mixer: impl FnOnce(Buf, Buf) -> Op) {
        let input = self.norm();
        let wide = self.program.buffer(parts.iter().map(|part| part.1).sum(), F32);
        let mixed = self.program.buffer(width, Bf16);
        let first = Linear { input, out: wide, ..self.noise.linear(parts, self.hidden, false, None) };
        let weights = vec![sparing_routes(&self.noise.matrix(self.format, self.hidden, width))];
        let last = Linear { input: mixed, weights, bias: None, out: self.residual, add: Some(0.8) };
        self.program.ops.extend([Op::Linear(first), mixer(wide, mixed), Op::Linear(last)]);
    }

    fn attention(&mut self, shape: [usize; 4], gated: bool) {
        let op = self.noise.attention(shape, gated, gated);
        let parts = [op.query_width(), op.kv.key_width(), op.kv.key_width()].map(|rows| (self.format, rows));
        self.mixer(&parts, op.output_width(), |input, out| Op::Attention(Attention { input, out, ..op }));
    }

    fn gated_delta(&mut self, shape: [usize; 4]) {
        let op = self.noise.gated_delta(shape, 4);
        let gates = (Format::Bf16, op.value_heads);
        let parts = [(self.format, op.channels()), (self.format, op.value_width()), gates, gates];
        self.mixer(&parts, op.value_width(), |input, out| Op::GatedDelta(GatedDelta { input, out, ..op }));
    }

    fn ffn(&mut self, inner: usize) {
        let (input, mlp) = (self.norm(), mlp_sparing_routes(self.noise.mlp(self.format, self.hidden, inner)));
        self.program.ops.push(Op::Ffn(Ffn { input, mlp, scale: 0.8, out: self.residual }));
    }

    /// Has the last block leave its result in `result`, on its way to the residual.
    fn post_norm(&mut self, result: Buf) {
        match self.program.ops.last_mut() {
            Some(Op::Linear(op)) => (op.out, op.add) = (result, None),
            Some(Op::Ffn(op)) => op.out = result,
            _ => return,
        }
        let weight = self.noise.vector(self.hidden, 0.5, 0.1);
        self.program.ops.push(Op::PostNorm(PostNorm {
            input: result,
            weight,
            eps: 1e-6,
            out: self.residual,
            add: Some(0.9),
        }));
    }

    fn router(&mut self) -> Router {
        let (reads, hidden) = (self.noise.shuffled(EXPERTS).into_iter(), self.hidden);
        let one_hot = reads.flat_map(|read| (0..hidden as u32).map(move |col| f32::from(col == read))).collect();
        Router::softmax(bf16_matrix(EXPERTS, hidden, one_hot), 2)
    }

    fn latent_moe(&mut self, width: usize) {
        let (input, format) = (self.norm(), self.format);
        let (latent, narrow) = (self.program.buffer(width, F32), self.program.buffer(width, Bf16));
        let experts =
            self.noise.mlps(EXPERTS, [format; 3], width, 128).into_iter().map(|it| Mlp::ungated(it.up, it.down));
        let moe = Moe { router_input: Some(input), ..Moe::new(narrow, self.router(), experts.collect(), latent) };
        let first = Linear { input, out: latent, ..self.noise.linear(&[(format, width)], self.hidden, false, None) };
        let weights = vec![sparing_routes(&self.noise.matrix(format, self.hidden, width))];
        let last = Linear { input: narrow, weights, bias: None, out: self.residual, add: Some(0.5) };
        let cast = || Op::Cast(Cast { input: latent, width, out: narrow });
        self.program.ops.extend([Op::Linear(first), cast(), Op::Moe(moe), cast(), Op::Linear(last)]);
    }

    fn moe(&mut self, shared: bool) {
        let (input, hidden) = (self.norm(), self.hidden);
        let op = self.noise.moe(self.format, [hidden, hidden, 2, EXPERTS], shared.then_some(hidden));
        let router = self.router();
        self.program.ops.push(Op::Moe(Moe {
            input,
            router,
            experts: op.experts.into_iter().map(mlp_sparing_routes).collect(),
            shared: op.shared.map(|shared| SharedExpert { mlp: mlp_sparing_routes(shared.mlp), ..shared }),
            out: self.residual,
            ..op
        }));
    }

    fn finish(mut self) -> Program {
        let (input, head) = (self.norm(), self.noise.matrix(Format::Bf16, IDS, self.hidden));
        self.program.ops.push(Op::Sample(Sample { scale: 2.0, ..Sample::new(input, head, IDS - 9) }));
        self.program
    }
}

fn bf16_matrix(rows: usize, cols: usize, values: Vec<f32>) -> Matrix {
    let data = Vec::from_iter(values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes())).into();
    Matrix::new(Format::Bf16, rows, cols, data, [].into()).expect("the values fit the shape")
}

/// The matrix with zeros in the rows that would write what routers read.
fn sparing_routes(matrix: &Matrix) -> Matrix {
    let mut bytes = matrix.data.bytes().to_vec();
    bytes[..EXPERTS * matrix.format.row_bytes(matrix.cols)].fill(0);
    Matrix { data: bytes.into(), ..matrix.clone() }
}

fn mlp_sparing_routes(mlp: Mlp) -> Mlp {
    Mlp { down: sparing_routes(&mlp.down), ..mlp }
}
