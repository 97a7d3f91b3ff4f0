//! The output head and sampling.

use spillway_backend::{self as model, Result};

use super::product::{Engine, Output, Product};
use crate::abi::{ANSWER_WORDS, GatherArgs, Order, SampleArgs};
use crate::arena::Region;
use crate::builder::Builder;
use crate::queue::{Kernel, Queue, Shape};
use crate::shared::Ptr;
use crate::source::Spec;
use crate::step::Step;

/// Rows whose logits are held at once. Scoring a whole prompt takes many rounds.
const ROUND: usize = 64;
/// Logits in a part of a row, and the most parts.
const PART: usize = 2048;
const MOST_PARTS: usize = 128;

pub struct Sample {
    gather: (Kernel, GatherArgs),
    head: Product,
    parts: Option<Kernel>,
    kernel: Kernel,
    args: SampleArgs,
}

impl Sample {
    pub fn new(b: &mut Builder, engine: Engine, op: &model::Sample, answers: Ptr<u32>) -> Self {
        let fast = engine != Engine::Portable;
        let (head, round) = (b.shared(&op.head, Region::HostWeights), ROUND.min(b.layout.step_tokens));
        let (rows, logits) = (b.scratch(round * head.cols), b.scratch(round * head.rows));
        let gather =
            GatherArgs { input: b.buffer(op.input), out: rows, width: head.cols as u32, ..GatherArgs::default() };
        let args = SampleArgs {
            logits,
            summaries: b.scratch(round * MOST_PARTS),
            answers,
            lanes: b.lanes,
            width: head.rows as u32,
            vocabulary: op.vocabulary as u32,
            parts: if fast { head.rows.div_ceil(PART).min(MOST_PARTS) as u32 } else { 0 },
            ..SampleArgs::default()
        };
        Self {
            gather: (b.kernel(Spec::new("gather.cu")), gather),
            head: Product::new(
                b,
                engine,
                head,
                None,
                rows,
                Output { scale: op.scale, ..Output::wide(logits, head.rows) },
            )
            .lm_head(),
            parts: fast.then(|| b.kernel(Spec::new("sample_parts.cu"))),
            kernel: b.kernel(Spec::new("sample.cu")),
            args,
        }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        for first in (0..step.picks).step_by(ROUND) {
            let (count, picks) = (ROUND.min(step.picks - first), step.pick_table.at(first));
            queue.launch(self.gather.0, Shape([count, 1, 1], 256, 0), &GatherArgs { picks, ..self.gather.1 })?;
            self.head.dense(queue, count, Order::WeightsEarly)?;
            let args = SampleArgs { picks, answers: self.args.answers.at(first * ANSWER_WORDS), ..self.args };
            if let Some(parts) = self.parts {
                queue.launch(parts, Shape([args.parts as usize, count, 1], 512, 0), &args)?;
            }
            queue.launch(self.kernel, Shape([count, 1, 1], 1024, 0), &args)?;
        }
        Ok(())
    }
}
