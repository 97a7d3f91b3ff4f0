//! Lowering: a program's ops as launches of kernels, and the variants that each has.

mod attention;
mod delta;
mod embed;
pub mod gemm;
mod gemm_amd;
mod hyper_connection;
mod indexer;
mod moe;
mod ngram;
mod norm;
mod sample;
mod token_shift;

use std::ops::Range;

use spillway_ir::{Candidate, Choices, KernelKey, Op, PORTABLE, Program, Result, Role};

use self::gemm::{Engine, Ffn, Gemms, Output};
use self::moe::Wait;
use crate::compile::abi::Pdl;
use crate::compile::shared::Ptr;
use crate::driver::Target;
use crate::driver::amd::Architecture;
use crate::expert_cache::{ExpertCache, Map};
use crate::runtime::builder::Builder;
use crate::runtime::host_ops::{HostOps, Port};
use crate::runtime::queue::Queue;
use crate::runtime::step::Step;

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
    let [gemms, experts, mixers]: [&[&str]; 3] = match &target.amd {
        None => [&[WARPGROUP, TENSOR], &[WARPGROUP, TENSOR, TENSOR_STREAM_WAIT], &[TENSOR]],
        Some(amd) if amd.wave == 64 => [&[MFMA, WAVE], &[MFMA, WAVE], &[WAVE]],
        Some(_) => [&[WMMA, WAVE], &[WMMA, WAVE], &[WAVE]],
    };
    let (variants, odd_shape): (&[&str], _) = match op {
        Op::Embed(_) | Op::TokenShift(_) | Op::Ngram(_) => (&[], None),
        Op::Norm(_) | Op::HyperPost(_) | Op::NgramGate(_) => (&[VECTOR], None),
        Op::HyperPre(op) => (gemms, hyper_connection::unsuited(op)),
        Op::Linear(_) | Op::Ffn(_) | Op::HyperLinear(_) => (gemms, gemm::unsuited(op.dense_matrices())),
        Op::Sample(_) => (if target.amd.is_some() { gemms } else { &[TENSOR] }, gemm::unsuited(op.dense_matrices())),
        Op::Attention(op) => (mixers, attention::unsuited(op)),
        Op::GatedDelta(op) => (mixers, delta::unsuited(op)),
        Op::Moe(moe) => {
            let routed = moe.experts.iter().take(1).flat_map(|mlp| mlp.matrices());
            (experts, gemm::unsuited(routed.chain(op.dense_matrices())))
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
        [Op::HyperPost(hyper_post), Op::HyperPre(hyper_pre)]
            if hyper_post.gates.is_some()
                && (hyper_pre.input, hyper_pre.streams) == (hyper_post.out, hyper_post.streams) =>
        {
            Some(KernelKey { op: "join-mix", ..ops[1].key() })
        }
        _ => None,
    }
}

enum Lowered {
    Embed(embed::Embed),
    Norm(norm::Norm),
    Linear(Gemms),
    Ffn(Box<Ffn>),
    Attention(Box<attention::Attention>),
    Delta(delta::Delta),
    Moe(Box<moe::Moe>),
    Sample(Box<sample::Sample>),
    TokenShift(token_shift::TokenShift),
    HyperPost(hyper_connection::Streams),
    HyperPre(Box<hyper_connection::HyperPre>),
    HyperLinear(Box<hyper_connection::HyperLinear>),
    Ngram(ngram::Ngram),
    NgramGate(ngram::NgramGate),
    ToHost(Port),
    /// The step pauses here for one of the [`HostOps`].
    OnHost(usize),
    ToDevice(Port),
}

struct PassOp {
    op: Lowered,
    role: Role,
    /// Whether its kernels may overlap their neighbours by PDL.
    overlap: bool,
}

/// The forward pass: the ops in order.
pub struct Pass(Vec<PassOp>);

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
        let shift_state = b.state_part(4 * program.token_shift_width());
        while let Some((index, mut op)) = ops.next() {
            let role = program.role(index);
            if op.needs_cpu() {
                let op = host.add(b, program, op, role);
                let before = op
                    .reads
                    .into_iter()
                    .map(Lowered::ToHost)
                    .chain((!op.is_lookup).then_some(Lowered::OnHost(op.index)));
                lowered.extend(before.chain(op.writes.into_iter().map(Lowered::ToDevice)).map(|op| PassOp {
                    op,
                    role,
                    overlap: false,
                }));
                continue;
            }
            let fused = ops.next_if(|&(index, next)| {
                program.role(index) == role && fusion([op, next], choices).is_some_and(|key| choices.fuses(&key))
            });
            let (mut hyper_post, mut norm) = (None, None);
            match (op, fused) {
                (Op::HyperPost(first), Some((_, hyper_pre))) => (hyper_post, op) = (Some(first), hyper_pre),
                (_, Some((_, Op::Norm(second)))) => norm = Some(second),
                _ => {}
            }
            b.arena.rewind(crate::runtime::arena::Region::Scratch);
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
                    let out = op.add.map_or(Output::f32(out, width), |scale| Output::added(out, width, scale));
                    let parts: Vec<_> = op.weights.iter().collect();
                    Lowered::Linear(Gemms::new(b, engine, &parts, op.bias.as_ref(), b.buffer(op.input), out))
                }
                Op::Ffn(op) => {
                    let out = Output::added(b.buffer(op.out), op.mlp.down.rows, op.scale);
                    Lowered::Ffn(Box::new(Ffn::new(b, engine, &op.mlp, b.buffer(op.input), out)))
                }
                Op::Attention(op) => Lowered::Attention(Box::new(attention::Attention::new(b, fast, op))),
                Op::GatedDelta(op) => Lowered::Delta(delta::Delta::new(b, fast, op)),
                Op::Moe(op) => {
                    let wait = if variant == TENSOR_STREAM_WAIT { Wait::InStream } else { Wait::InKernel };
                    let layer = layers.next().unwrap_or_default();
                    Lowered::Moe(Box::new(moe::Moe::new(b, engine, wait, op, norm, map, layer)))
                }
                Op::Sample(op) => Lowered::Sample(Box::new(sample::Sample::new(b, engine, op, answers))),
                Op::TokenShift(op) => Lowered::TokenShift(token_shift::TokenShift::new(b, program, op, shift_state)),
                Op::HyperPost(op) => Lowered::HyperPost(hyper_connection::Streams::hyper_post(b, fast, op)),
                Op::HyperPre(op) => {
                    Lowered::HyperPre(Box::new(hyper_connection::HyperPre::new(b, engine, hyper_post, op)))
                }
                Op::HyperLinear(op) => {
                    Lowered::HyperLinear(Box::new(hyper_connection::HyperLinear::new(b, engine, op)))
                }
                Op::Ngram(op) => Lowered::Ngram(ngram::Ngram::new(b, op)),
                Op::NgramGate(op) => Lowered::NgramGate(ngram::NgramGate::new(b, fast, op)),
            };
            lowered.push(PassOp { op: next, role, overlap: fast });
        }
        Self(lowered)
    }

    /// The runs of ops that the device does at one go, each with the op that the CPU does after it.
    pub fn segments(&self, drafting: bool) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let pauses = self.0.iter().enumerate().filter_map(move |(at, PassOp { op, role, .. })| match *op {
            Lowered::OnHost(index) if role.runs(drafting) => Some((at, Some(index))),
            _ => None,
        });
        pauses.chain([(self.0.len(), None)]).scan(0, |start, (end, op)| Some((std::mem::replace(start, end)..end, op)))
    }

    pub fn launch(
        &self,
        segment: Range<usize>,
        queue: &mut Queue,
        step: &Step,
        experts: &mut ExpertCache,
    ) -> Result<()> {
        for PassOp { op, overlap, .. } in self.0[segment].iter().filter(|it| it.role.runs(step.drafting)) {
            queue.overlap = *overlap;
            match op {
                Lowered::Embed(op) => op.launch(queue, step),
                Lowered::Norm(op) => op.launch(queue, step.tokens),
                Lowered::Linear(op) => op.each().try_for_each(|(gemm, pdl)| gemm.dense(queue, step.tokens, pdl)),
                Lowered::Ffn(op) => {
                    [&op.up, &op.down].iter().try_for_each(|p| p.dense(queue, step.tokens, Pdl::PrefetchWeights))
                }
                Lowered::Attention(op) => op.launch(queue, step),
                Lowered::Delta(op) => op.launch(queue, step),
                Lowered::Moe(op) => op.launch(queue, step, experts),
                Lowered::Sample(op) => op.launch(queue, step),
                Lowered::TokenShift(op) => op.launch(queue, step),
                Lowered::HyperPost(op) => op.launch(queue, step.tokens),
                Lowered::HyperPre(op) => op.launch(queue, step.tokens),
                Lowered::HyperLinear(op) => op.launch(queue, step.tokens),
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
