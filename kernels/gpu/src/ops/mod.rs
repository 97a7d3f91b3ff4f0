//! A program's ops as launches of kernels, and the variants that each has.

mod attention;
mod carry;
mod delta;
mod embed;
mod indexer;
mod moe;
mod ngram;
mod norm;
pub mod product;
mod sample;
mod streams;
mod wave;

use std::ops::Range;

use spillway_backend::{Candidate, Choices, KernelKey, Op, PORTABLE, Program, Result, Role};

use self::moe::Wait;
use self::product::{Engine, Feed, Output, Products};
use crate::abi::Order;
use crate::amd::Architecture;
use crate::builder::Builder;
use crate::driver::Target;
use crate::experts::{Experts, Map};
use crate::host_ops::{HostOps, Port};
use crate::queue::Queue;
use crate::shared::Ptr;
use crate::step::Step;

const WARPGROUP: &str = "warpgroup";
const TENSOR: &str = "tensor";
/// Tensor cores, with the stream instead of a kernel waiting for the CPU's experts.
const TENSOR_STREAM_WAIT: &str = "tensor-stream-wait";
const VECTOR: &str = "vector";
/// AMD's: ordinary arithmetic, and the same with matrix cores for many tokens.
const WAVE: &str = "wave";
const WMMA: &str = "wmma";
const MFMA: &str = "mfma";

/// Ways to run an op, fastest first.
pub fn candidates(target: &Target, op: &Op) -> Vec<Candidate> {
    let cores = target.amd.as_ref().and_then(Architecture::cores);
    let [products, experts, mixers]: [&[&str]; 3] = match &target.amd {
        None => [&[WARPGROUP, TENSOR], &[WARPGROUP, TENSOR, TENSOR_STREAM_WAIT], &[TENSOR]],
        Some(amd) if amd.wave == 64 => [&[MFMA, WAVE], &[MFMA, WAVE], &[WAVE]],
        Some(_) => [&[WMMA, WAVE], &[WMMA, WAVE], &[WAVE]],
    };
    let (variants, odd_shape): (&[&str], _) = match op {
        Op::Embed(_) | Op::Carry(_) | Op::Ngram(_) => (&[], None),
        Op::Norm(_) | Op::Join(_) | Op::NgramGate(_) => (&[VECTOR], None),
        Op::Mix(op) => (products, streams::unsuited(op)),
        Op::Linear(_) | Op::Feed(_) | Op::StreamLinear(_) => (products, product::unsuited(op.dense_matrices())),
        Op::Sample(_) => {
            (if target.amd.is_some() { products } else { &[TENSOR] }, product::unsuited(op.dense_matrices()))
        }
        Op::Attention(op) => (mixers, attention::unsuited(op)),
        Op::GatedDelta(op) => (mixers, delta::unsuited(op)),
        Op::Moe(moe) => {
            let routed = moe.experts.iter().take(1).flat_map(|mlp| mlp.matrices());
            (experts, product::unsuited(routed.chain(op.dense_matrices())))
        }
    };
    let candidates = variants.iter().map(|&variant| {
        let lacking = match variant {
            WARPGROUP if !target.warpgroups => Some("needs Hopper's warpgroup instructions".to_owned()),
            TENSOR | TENSOR_STREAM_WAIT if !target.tensor_cores => Some("needs bf16 tensor cores".to_owned()),
            WMMA if cores.is_none() => Some("needs the matrix cores of RDNA 3 or 4".to_owned()),
            MFMA if cores.is_none() => Some("needs the matrix cores of CDNA 2 or later".to_owned()),
            _ => None,
        };
        Candidate { variant, unsuited: lacking.or_else(|| odd_shape.clone()) }
    });
    candidates.chain([Candidate { variant: PORTABLE, unsuited: None }]).collect()
}

/// The kernel that can run two neighbouring ops as one.
pub fn fusion(ops: [&Op; 2], choices: &Choices) -> Option<KernelKey> {
    if ops.iter().any(|op| op.needs_cpu() || choices.variant(op) == PORTABLE) {
        return None;
    }
    match ops {
        [Op::Moe(moe), Op::Norm(norm)] if norm.input == moe.out => {
            Some(KernelKey { op: "experts-norm", ..ops[0].key() })
        }
        [Op::Join(join), Op::Mix(mix)]
            if join.gates.is_some() && (mix.input, mix.streams) == (join.out, join.streams) =>
        {
            Some(KernelKey { op: "join-mix", ..ops[1].key() })
        }
        _ => None,
    }
}

enum Lowered {
    Embed(embed::Embed),
    Norm(norm::Norm),
    Linear(Products),
    Feed(Box<Feed>),
    Attention(Box<attention::Attention>),
    Delta(delta::Delta),
    Moe(Box<moe::Moe>),
    Sample(Box<sample::Sample>),
    Carry(carry::Carry),
    Join(streams::Streams),
    Mix(Box<streams::Mix>),
    StreamLinear(Box<streams::StreamLinear>),
    Ngram(ngram::Ngram),
    NgramGate(ngram::NgramGate),
    ToHost(Port),
    /// The step pauses here for one of the [`HostOps`].
    OnHost(usize),
    ToDevice(Port),
}

/// The ops in order, each with its role and whether its kernels may overlap their neighbours.
pub struct Pass(Vec<(Lowered, Role, bool)>);

impl Pass {
    pub fn new(
        b: &mut Builder,
        program: &Program,
        choices: &Choices,
        map: &Map,
        answers: Ptr<u32>,
        host: &mut HostOps,
    ) -> Self {
        let (mut ops, mut lowered, mut layers) = (program.ops.iter().enumerate().peekable(), Vec::new(), 0..);
        let carried = b.state_part(4 * program.carried());
        while let Some((index, mut op)) = ops.next() {
            let role = program.role(index);
            if op.needs_cpu() {
                let op = host.add(b, program, op, role);
                let before = op
                    .reads
                    .into_iter()
                    .map(Lowered::ToHost)
                    .chain((!op.is_lookup).then_some(Lowered::OnHost(op.index)));
                lowered.extend(before.chain(op.writes.into_iter().map(Lowered::ToDevice)).map(|it| (it, role, false)));
                continue;
            }
            let fused = ops.next_if(|&(index, next)| {
                program.role(index) == role && fusion([op, next], choices).is_some_and(|key| choices.fuses(&key))
            });
            let (mut join, mut norm) = (None, None);
            match (op, fused) {
                (Op::Join(first), Some((_, mix))) => (join, op) = (Some(first), mix),
                (_, Some((_, Op::Norm(second)))) => norm = Some(second),
                _ => {}
            }
            b.arena.rewind(crate::arena::Region::Scratch);
            let variant = choices.variant(op);
            let engine = match variant {
                PORTABLE => Engine::Portable,
                WARPGROUP => Engine::Warpgroup,
                WAVE => Engine::Wave,
                WMMA | MFMA => Engine::Cores,
                _ => Engine::Tensor,
            };
            let fast = engine != Engine::Portable;
            let next = match op {
                Op::Embed(op) => Lowered::Embed(embed::Embed::new(b, op)),
                Op::Norm(op) => Lowered::Norm(norm::Norm::new(b, fast, op)),
                Op::Linear(op) => {
                    let (out, width) = (b.buffer(op.out), program.buffers[op.out.0].width);
                    let out = op.add.map_or(Output::wide(out, width), |scale| Output::added(out, width, scale));
                    let parts: Vec<_> = op.weights.iter().collect();
                    Lowered::Linear(Products::new(b, engine, &parts, op.bias.as_ref(), b.buffer(op.input), out))
                }
                Op::Feed(op) => {
                    let out = Output::added(b.buffer(op.out), op.mlp.down.rows, op.scale);
                    Lowered::Feed(Box::new(Feed::new(b, engine, &op.mlp, b.buffer(op.input), out)))
                }
                Op::Attention(op) => Lowered::Attention(Box::new(attention::Attention::new(b, fast, op))),
                Op::GatedDelta(op) => Lowered::Delta(delta::Delta::new(b, fast, op)),
                Op::Moe(op) => {
                    let wait = if variant == TENSOR_STREAM_WAIT { Wait::InStream } else { Wait::InKernel };
                    let layer = layers.next().unwrap_or_default();
                    Lowered::Moe(Box::new(moe::Moe::new(b, engine, wait, op, norm, map, layer)))
                }
                Op::Sample(op) => Lowered::Sample(Box::new(sample::Sample::new(b, engine, op, answers))),
                Op::Carry(op) => Lowered::Carry(carry::Carry::new(b, program, op, carried)),
                Op::Join(op) => Lowered::Join(streams::Streams::join(b, fast, op)),
                Op::Mix(op) => Lowered::Mix(Box::new(streams::Mix::new(b, engine, join, op))),
                Op::StreamLinear(op) => Lowered::StreamLinear(Box::new(streams::StreamLinear::new(b, engine, op))),
                Op::Ngram(op) => Lowered::Ngram(ngram::Ngram::new(b, op)),
                Op::NgramGate(op) => Lowered::NgramGate(ngram::NgramGate::new(b, fast, op)),
            };
            lowered.push((next, role, fast));
        }
        Self(lowered)
    }

    /// The runs of ops that the device does at one go, each with the op that the CPU does after it.
    pub fn segments(&self, drafting: bool) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let pauses = self.0.iter().enumerate().filter_map(move |(at, (op, role, _))| match *op {
            Lowered::OnHost(index) if role.runs(drafting) => Some((at, Some(index))),
            _ => None,
        });
        pauses.chain([(self.0.len(), None)]).scan(0, |start, (end, op)| Some((std::mem::replace(start, end)..end, op)))
    }

    pub fn launch(&self, segment: Range<usize>, queue: &mut Queue, step: &Step, experts: &mut Experts) -> Result<()> {
        for (op, _, overlap) in self.0[segment].iter().filter(|(_, role, _)| role.runs(step.drafting)) {
            queue.overlap = *overlap;
            match op {
                Lowered::Embed(op) => op.launch(queue, step),
                Lowered::Norm(op) => op.launch(queue, step.tokens),
                Lowered::Linear(op) => {
                    op.each().try_for_each(|(product, order)| product.dense(queue, step.tokens, order))
                }
                Lowered::Feed(op) => {
                    [&op.up, &op.down].iter().try_for_each(|p| p.dense(queue, step.tokens, Order::WeightsEarly))
                }
                Lowered::Attention(op) => op.launch(queue, step),
                Lowered::Delta(op) => op.launch(queue, step),
                Lowered::Moe(op) => op.launch(queue, step, experts),
                Lowered::Sample(op) => op.launch(queue, step),
                Lowered::Carry(op) => op.launch(queue, step),
                Lowered::Join(op) => op.launch(queue, step.tokens),
                Lowered::Mix(op) => op.launch(queue, step.tokens),
                Lowered::StreamLinear(op) => op.launch(queue, step.tokens),
                Lowered::Ngram(op) => op.launch(queue, step),
                Lowered::NgramGate(op) => op.launch(queue, step),
                Lowered::ToHost(port) => port.to_host(queue, step.tokens),
                Lowered::OnHost(_) => Ok(()),
                Lowered::ToDevice(port) => port.to_device(queue, step.tokens),
            }?;
        }
        queue.barrier();
        Ok(())
    }
}
