//! The n-gram embedding: its lookup, and the gate through which it joins the streams.

use spillway_ir::{self as model, Result};

use super::hyper_connection::vectorized;
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{NgramArgs, NgramGateArgs, NgramHead};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::arena::Region;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

pub struct Ngram {
    hash: Kernel,
    lookup: Kernel,
    args: NgramArgs,
    heads: usize,
    threads: usize,
}

impl Ngram {
    pub fn new(b: &mut Builder, op: &model::Ngram) -> Self {
        let table = b.shared(&op.table, Region::HostNgrams);
        let heads = op.heads.iter().map(|head| NgramHead { first: head.start, rows: head.len() as u32 });
        let args = NgramArgs {
            token_slots: b.token_slots,
            multipliers: b.constants(&op.multipliers),
            heads: b.constants(&Vec::from_iter(heads)),
            hashes: b.scratch_rows(op.depth()),
            table: table.data,
            scales: table.scales,
            out: b.buffer(op.out),
            state_offset: b.state_part(4 * op.depth()),
            depth: op.depth() as u32,
            boundary: op.boundary,
            width: table.cols as u32,
            ..NgramArgs::default()
        };
        let spec = Spec::new("embedding/ngram_lookup.cu").formats([table.format; 2]);
        let threads = (table.cols / if spec.is_block_quant() { 32 } else { 1 }).next_multiple_of(32).min(256);
        Self {
            hash: b.kernel(Spec::new("embedding/ngram_hash.cu")),
            lookup: b.kernel(spec),
            args,
            heads: op.heads.len(),
            threads,
        }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let args =
            NgramArgs { rows: step.row_table, sequences: step.sequence_table, tokens: step.tokens as u32, ..self.args };
        queue.launch(self.hash, LaunchConfig::new([step.tokens.div_ceil(32), 1, 1], 32, 0), &args)?;
        queue.launch(self.lookup, LaunchConfig::new([step.tokens, self.heads, 1], self.threads, 0), &args)
    }
}

pub struct NgramGate {
    gate: Kernel,
    convolve: Kernel,
    args: NgramGateArgs,
}

impl NgramGate {
    pub fn new(b: &mut Builder, fast: bool, op: &model::NgramGate) -> Self {
        let args = NgramGateArgs {
            input: b.buffer(op.input),
            key_norm: b.vector(&op.key_norm),
            query_norm: b.vector(&op.query_norm),
            conv_norm: b.vector(&op.conv_norm),
            conv: b.vector(&op.conv),
            normed: b.scratch_rows(op.channels()),
            streams: b.buffer(op.out),
            state_offset: b.state_part(4 * op.depth() * op.channels()),
            width: op.width() as u32,
            channels: op.channels() as u32,
            dilation: op.dilation as u32,
            eps: op.eps,
            ..NgramGateArgs::default()
        };
        let convolve = b.kernel(Spec::new("embedding/ngram_conv.cu").define("TAPS", op.taps));
        Self { gate: b.kernel(vectorized("embedding/ngram_gate.cu", fast, op.width())), convolve, args }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let args = NgramGateArgs { rows: step.row_table, sequences: step.sequence_table, ..self.args };
        let [width, channels] = [args.width, args.channels].map(|size| size as usize);
        let threads = width.div_ceil(4).next_multiple_of(32).min(1024);
        queue.launch(self.gate, LaunchConfig::new([step.tokens, channels / width, 1], threads, 0), &args)?;
        queue.launch(self.convolve, LaunchConfig::new([step.tokens, channels.div_ceil(256), 1], 256, 0), &args)
    }
}

impl GpuOp for model::Ngram {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Ngram::new(to.b, self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}

impl GpuOp for model::NgramGate {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = NgramGate::new(to.b, to.variant.is_fast(), self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}
