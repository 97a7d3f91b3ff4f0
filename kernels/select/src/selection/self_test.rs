//! The self-test: probes that between them launch every compiled form of a kernel that the model will.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rayon::prelude::*;
use spillway_ir::{
    Attention, BackendConfig, Choices, Device, Error, ExpertSettings, KernelKey, LatentAttention, Mlp, Moe, Noise,
    Norm, Op, PAGE_TOKENS, Program, Result, Router, Shape, Strategy,
};

use super::{Reason, UNFUSED};
use crate::probe::{Coverage, Probe, alone};

const COVERAGE: Coverage = Coverage {
    distinct_rows: 7,
    long: 0,
    poison: false,
    brief: false,
    few: false,
    every_size: false,
    outliers: false,
    rope_offsets: false,
};
/// Takes a sequence past the four pages from which a short chunk's attention is split-KV.
const LONG_PREFIX: usize = 2 * PAGE_TOKENS + 2;
/// An indexer that keeps this many tokens keeps all that a probe has, and so leaves a prompt to the dense kernels.
const WHOLE_CONTEXT: usize = 8 * PAGE_TOKENS;
/// Multiples of the rows and experts that [`Operator::shrink`](spillway_ir::Operator::shrink) keeps, for forms that depend on them. The last keeps them all.
const SCALES: [usize; 6] = [4, 16, 32, 64, 256, 1 << 24];
/// The experts of the probe for elastic KV pages, and how many of them are cached.
const ELASTIC_CASE: (usize, usize) = (32, 24);

/// A probe, and the slots of its expert cache.
struct Case {
    probe: Probe,
    cache_slots: usize,
}

impl Case {
    fn new(program: Program, config: &BackendConfig) -> Result<Self> {
        let caches = Vec::from_iter(program.ops.iter().flat_map(|op| op.caches()));
        let is_long = program.ops.len() == 1 && caches.iter().any(|cache| cache.window.is_none());
        let every_size = caches.is_empty() && !program.ops[0].is_recurrent();
        let coverage = Coverage { long: if is_long { LONG_PREFIX } else { 0 }, every_size, ..COVERAGE };
        // Fewer slots than a step needs, so that it hits, misses and evicts.
        let cache_slots = config.experts.cache_slots.min(program.expert_count().div_ceil(2));
        Ok(Self { probe: Probe::new(Arc::new(program), coverage)?.deterministic(config.deterministic), cache_slots })
    }

    /// Experts beside an attention op whose KV pages overwrite some of their slots.
    fn with_elastic_pages(op: &Moe, config: &BackendConfig) -> Result<Self> {
        let (experts, cache_slots) = ELASTIC_CASE;
        let attention = Op::Attention(Noise::new(2).attention([1, 1, 16, 16], false, false));
        let Self { probe, .. } = Self::new(Program::isolate([Op::Moe(tiny_moe(op, experts)), attention]), config)?;
        Ok(Self { probe: probe.with_elastic_pages(), cache_slots })
    }

    /// Two layers with one router and input, so that the first prefetches just what the second needs.
    fn with_prefetch(op: &Moe, config: &BackendConfig) -> Result<Self> {
        let layer = Op::Moe(tiny_moe(op, ELASTIC_CASE.0));
        Self::new(Program::isolate([layer.clone(), layer]), config)
    }

    fn fault(&self, device: &dyn Device, config: &BackendConfig, choices: &Choices) -> Option<Reason> {
        let experts = ExpertSettings { cache_slots: self.cache_slots, ..config.experts };
        self.probe.check(device, choices, experts, config.cpu_threads).err()
    }
}

/// The self-tests of one kernel's candidates.
pub struct SelfTests<'a> {
    pub device: &'a dyn Device,
    config: &'a BackendConfig,
    /// The draft head's ops.
    head: &'a [Op],
    pub key: KernelKey,
    /// The CPU's variant beside a GPU, and for a fusion those of its ops.
    others: Choices,
    /// One of each shape, and how many have it. Each is one op, or those that a fusion spans.
    pub shapes: Vec<(&'a [Op], usize)>,
    /// Made when they are first needed.
    cases: Option<Vec<Case>>,
}

impl<'a> SelfTests<'a> {
    pub fn new(
        device: &'a dyn Device,
        config: &'a BackendConfig,
        head: &'a [Op],
        key: KernelKey,
        others: Choices,
        runs: impl IntoIterator<Item = &'a [Op]>,
    ) -> Self {
        let (mut shapes, mut places) = (Vec::new(), BTreeMap::new());
        for run in runs {
            let place = *places.entry(signature(run)).or_insert(shapes.len());
            if place == shapes.len() {
                shapes.push((run, 0));
            }
            shapes[place].1 += 1;
        }
        Self { device, config, head, key, others, shapes, cases: None }
    }

    pub fn choices(&self, variant: &'static str) -> Choices {
        let mut choices = self.others.clone();
        choices.0.insert(self.key.clone(), variant);
        choices
    }

    /// Why a variant does not pass, if it does not.
    pub fn fault(&mut self, variant: &'static str) -> Result<Option<Reason>> {
        // Each of the ops has passed by itself.
        if variant == UNFUSED {
            return Ok(None);
        }
        if self.cases.is_none() {
            self.cases = Some(self.prepare()?);
        }
        let choices = self.choices(variant);
        Ok(self.cases.iter().flatten().find_map(|case| case.fault(self.device, self.config, &choices)))
    }

    fn prepare(&self) -> Result<Vec<Case>> {
        let (config, mut programs) = (self.config, Vec::new());
        for &(run, _) in &self.shapes {
            let drafts = self.head.as_ptr_range().contains(&run.as_ptr());
            match run {
                [op] => programs.extend(self.proxies(op)?.into_iter().map(|proxy| (alone(proxy), drafts))),
                _ => programs.push((fusion_proxy(run)?, drafts)),
            }
        }
        let case = |(program, drafts)| {
            Case::new(program, config).map_err(|error| match error {
                Error::Unavailable { reason, .. } if drafts => Error::unavailable(
                    format!("the draft head cannot be used: {}", reason.replacen("the model's", "its", 1)),
                    "download or convert it again, or serve without it with --speculation lookup",
                ),
                other => other,
            })
        };
        let mut cases: Vec<Case> = programs.into_par_iter().map(case).collect::<Result<_>>()?;
        if let ([Op::Moe(op)], 1..) = (self.shapes[0].0, config.elastic_pages) {
            cases.push(Case::with_elastic_pages(op, config)?);
        }
        if let ([Op::Moe(op)], Strategy::Offload | Strategy::Hybrid) = (self.shapes[0].0, config.experts.strategy) {
            cases.push(Case::with_prefetch(op, config)?);
        }
        Ok(cases)
    }

    /// Small ops that between them have every compiled form of a model's op.
    fn proxies(&self, op: &Op) -> Result<Vec<Op>> {
        let smallest = shrink(op, 1)?;
        let mut missing = &self.forms(op) - &self.forms(&smallest);
        let mut proxies = Vec::from_iter(dense_attention(&smallest));
        proxies.insert(0, smallest);
        let mut larger = all_experts(op).map(Ok).into_iter().chain(SCALES.into_iter().map(|scale| shrink(op, scale)));
        while !missing.is_empty()
            && let Some(proxy) = larger.next().transpose()?
        {
            let forms = self.forms(&proxy);
            if !missing.is_disjoint(&forms) {
                missing = &missing - &forms;
                proxies.push(proxy);
            }
        }
        Ok(proxies)
    }

    /// Those of all candidates that suit the op.
    fn forms(&self, op: &Op) -> BTreeSet<String> {
        let program = alone(op.clone());
        let suited = self.device.candidates(op).into_iter().filter(|candidate| candidate.unsuited.is_none());
        suited.flat_map(|it| self.device.compiled_forms(&program, self.config, &self.choices(it.variant))).collect()
    }
}

fn shrink(op: &Op, scale: usize) -> Result<Op> {
    let mut op = op.clone();
    op.shrink(scale).map(|()| op)
}

/// This many experts of noise in the op's formats, each as small as those allow.
fn tiny_moe(op: &Moe, count: usize) -> Moe {
    let formats = op.experts[0].matrices().map(|matrix| matrix.format);
    let width =
        formats.iter().chain([&op.router.weights.format]).map(|format| format.block_cols()).fold(64, usize::max);
    let mut noise = Noise::new(2);
    let gated_alike = |mlp: Mlp| if op.experts[0].gate.is_some() { mlp } else { Mlp::ungated(mlp.up, mlp.down) };
    Moe {
        router: Router {
            weights: noise.matrix(op.router.weights.format, count, width),
            bias: None,
            selection_bias: None,
            groups: None,
            expert_scales: None,
            top_k: op.router.top_k.min(count),
            ..op.router
        },
        experts: noise.mlps(count, formats, width, width).into_iter().map(gated_alike).collect(),
        shared: None,
        ..*op
    }
}

/// Routing is compiled for the number of experts.
fn all_experts(op: &Op) -> Option<Op> {
    let Op::Moe(moe) = op else { return None };
    let mut proxy = Op::Moe(tiny_moe(moe, moe.experts.len()));
    let [_, routed] = proxy.matrices_mut();
    routed.into_iter().for_each(|matrix| matrix.placement = moe.placement());
    Some(proxy)
}

/// A sparse attention op as it runs within its indexer's budget.
fn dense_attention(op: &Op) -> Option<Op> {
    if let Op::LatentAttention(op) = op {
        return op.selection.map(|_| Op::LatentAttention(LatentAttention { budget: WHOLE_CONTEXT, ..op.clone() }));
    }
    let Op::Attention(op) = op else { return None };
    let mut indexer = op.indexer.clone()?;
    indexer.budget = WHOLE_CONTEXT / indexer.group;
    Some(Op::Attention(Attention { indexer: Some(indexer), ..op.clone() }))
}

/// Small ops in place of those that a fusion spans. They share buffers as the model's do, since one may be both an input
/// and an output.
fn fusion_proxy(run: &[Op]) -> Result<Program> {
    let proxy = |op: &Op| {
        Ok(match shrink(op, 1)? {
            // A trained weight may be so large that the rounding of one right value decides a whole row.
            Op::Norm(op) => Op::Norm(Norm { weight: Noise::new(2).vector(op.weight.len(), 1.0, 0.2), ..op }),
            small if small.operands() == op.operands() => small,
            // With fewer rows, it would not fit its neighbours.
            _ => op.clone(),
        })
    };
    run.iter().map(proxy).collect::<Result<Vec<_>>>().map(Program::isolate)
}

/// Equal for runs of ops that take the same paths through a kernel: their shapes, and which operands share a buffer.
pub fn signature(run: &[Op]) -> (Vec<Shape>, Vec<usize>) {
    let bufs = Vec::from_iter(run.iter().flat_map(|op| op.operands()).map(|operand| operand.buf));
    let first_uses = bufs.iter().filter_map(|buf| bufs.iter().position(|other| other == buf));
    (run.iter().map(Op::shape).collect(), first_uses.collect())
}
