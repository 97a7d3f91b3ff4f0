//! The LM head and the sampler.

use spillway_ir::{self as model, Result};

use super::gemm::{self, Engine, Gemm, Output};
use super::softcap::Softcap;
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{ANSWER_WORDS, GatherArgs, Pdl, SAMPLER_PARTS, SampleArgs};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::arena::Region;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

/// Rows whose logits are held at once. Scoring a whole prompt takes many rounds.
const ROUND: usize = 64;
/// Warps in a block of `sampler_partials.cu`.
const PARTS_PER_BLOCK: usize = 8;

pub struct Sample {
    gather: Kernel,
    gather_args: GatherArgs,
    head: Gemm,
    softcap: Option<Softcap>,
    partials: Kernel,
    kernel: Kernel,
    args: SampleArgs,
}

impl Sample {
    pub fn new(b: &mut Builder, engine: Engine, op: &model::Sample, answers: Ptr<u32>) -> Self {
        let (head, round) = (b.shared(&op.head, Region::HostWeights), ROUND.min(b.config.max_num_batched_tokens));
        let (rows, logits) = (b.scratch(round * head.cols), b.scratch(round * head.rows));
        let gather =
            GatherArgs { input: b.buffer(op.input), out: rows, width: head.cols as u32, ..GatherArgs::default() };
        let part_length = head.rows.div_ceil(SAMPLER_PARTS).next_multiple_of(32);
        let parts = head.rows.div_ceil(part_length);
        let args = SampleArgs {
            logits,
            summaries: b.scratch(round * parts),
            answers,
            token_slots: b.token_slots,
            width: head.rows as u32,
            vocabulary: op.vocabulary as u32,
            parts: parts as u32,
            part_length: part_length as u32,
            ..SampleArgs::default()
        };
        Self {
            gather: b.kernel(Spec::new("sampling/gather_rows.cu")),
            gather_args: gather,
            head: Gemm::new(b, engine, head, None, rows, Output { scale: op.scale, ..Output::f32(logits, head.rows) })
                .lm_head(),
            softcap: op.softcap.map(|cap| Softcap::new(b, logits, head.rows, cap)),
            partials: b.kernel(Spec::new("sampling/sampler_partials.cu")),
            kernel: b.kernel(Spec::new("sampling/sampler.cu")),
            args,
        }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        for first in (0..step.sample_requests).step_by(ROUND) {
            let (count, sample_requests) =
                (ROUND.min(step.sample_requests - first), step.sample_request_table.at(first));
            queue.launch(
                self.gather,
                LaunchConfig::new([count, 1, 1], 256, 0),
                &GatherArgs { sample_requests, ..self.gather_args },
            )?;
            self.head.dense(queue, count, Pdl::PrefetchWeights)?;
            self.softcap.iter().try_for_each(|softcap| softcap.launch(queue, count))?;
            let args = SampleArgs { sample_requests, answers: self.args.answers.at(first * ANSWER_WORDS), ..self.args };
            let blocks = (args.parts as usize).div_ceil(PARTS_PER_BLOCK);
            queue.launch(self.partials, LaunchConfig::new([blocks, count, 1], 32 * PARTS_PER_BLOCK, 0), &args)?;
            queue.launch(self.kernel, LaunchConfig::new([count, 1, 1], SAMPLER_PARTS, 0), &args)?;
        }
        Ok(())
    }
}

impl GpuOp for model::Sample {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_matmuls(target, &[Variant::Warpgroup, Variant::Tensor])
    }

    fn unsuited(&self) -> Option<String> {
        gemm::unsuited([&self.head])
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Sample::new(to.b, to.variant.engine(), self, to.answers);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}
