//! Expert prefetch in decode: a layer's router also runs on the input of the layer before, and the experts that it
//! would miss cross PCIe while the kernels in between leave that idle. It only fills the cache, so a wrong guess
//! changes no result.

use spillway_ir::Result;

use super::gemm::Gemms;
use super::moe::plan_config;
use crate::compile::abi::{PlanArgs, PrefetchCopyArgs, PrefetchPlanArgs, RouteArgs};
use crate::compile::shared::{Bf16, Ptr};
use crate::expert_cache::Map;
use crate::runtime::queue::{Branch, Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

/// Blocks of the copy. Their loads in flight fill PCIe, and more would delay the reads of the CPU's results.
const COPY_BLOCKS: usize = 48;
const COPY_THREADS: usize = 64;

/// A MoE layer's prefetch, which the layer before it launches.
pub struct Prefetch {
    scores: Gemms,
    plan: Kernel,
    args: PrefetchPlanArgs,
    copy: Kernel,
    bytes: usize,
}

impl Prefetch {
    /// From the layer's own router and plan, and the input of the router before.
    pub fn new(map: &Map, router: &Gemms, own: PlanArgs, input: Ptr<Bf16>, [plan, copy]: [Kernel; 2]) -> Self {
        let (layer, route) = (own.layer as usize, RouteArgs { scores: map.lookahead.scores, ..own.route });
        let args = PrefetchPlanArgs {
            plan: PlanArgs { route, ..own },
            list: map.lookahead.lists[layer % 2],
            running_first: map.layers[layer - 1].first_expert as u32,
        };
        Self { scores: router.redirected(input, route.scores), plan, args, copy, bytes: map.layers[layer].bytes }
    }

    /// [`Branch::PrefetchPlan`] must be joined before the input changes, and before the layer's own plan.
    pub fn score(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        queue.fork(Branch::PrefetchPlan, |queue| {
            self.scores.each().try_for_each(|(gemm, pdl)| gemm.router(queue, step.tokens, pdl))
        })
    }

    /// Comes after the plan of the layer before.
    pub fn plan(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let route = RouteArgs { tokens: step.tokens as u32, ..self.args.plan.route };
        let args = PrefetchPlanArgs { plan: PlanArgs { route, costs: step.costs, ..self.args.plan }, ..self.args };
        queue.fork(Branch::PrefetchPlan, |queue| queue.launch(self.plan, plan_config(&route), &args))
    }

    /// The layer's experts must join [`Branch::PrefetchCopy`].
    pub fn copy(&self, queue: &mut Queue) -> Result<()> {
        let args = PrefetchCopyArgs { list: self.args.list, bytes: self.bytes as u64 };
        let config = LaunchConfig::new([COPY_BLOCKS, 1, 1], COPY_THREADS, 0);
        queue.fork(Branch::PrefetchPlan, |queue| {
            queue.fork(Branch::PrefetchCopy, |queue| queue.launch(self.copy, config, &args))
        })
    }
}
