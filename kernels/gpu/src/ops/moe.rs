//! The MoE layer: routing, the experts' grouped GEMMs, and the combine.

use std::mem::offset_of;
use std::sync::{Arc, OnceLock};

use spillway_ir::{self as model, Operator, Result, Scoring, Strategy, WeightClass};

use super::expert_prefetch::Prefetch;
use super::gemm::{self, Engine, Ffn, Gemms, Output};
use super::norm::Norm;
use super::work_list::WorkList;
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{
    Combine, CopyArgs, FLAG_IDLE, MAX_TOP_K, Pdl, PlanArgs, PlanState, PostArgs, PrefetchState, RouteArgs,
};
use crate::compile::shared::{Bf16, Ptr};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::expert_cache::{ExpertCache, Map};
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Branch, Kernel, LaunchConfig, Queue};
use crate::runtime::step::{MAX_DECODE, Step};

/// `expert_cache_plan.cu` has a thread for each expert of a layer.
const MAX_EXPERTS: usize = 1024;
/// The tokens of a GEMV's tile, of which an entry in a decode step's list has a whole number at most.
const MIN_ITEM_TOKENS: usize = 8;

impl GpuOp for model::Moe {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_matmuls(target, &[Variant::Warpgroup, Variant::Tensor, Variant::TensorStreamWait])
    }

    fn unsuited(&self) -> Option<String> {
        let own = self.classed_matrices().take_while(|&(class, _)| class != WeightClass::RoutedExperts);
        gemm::unsuited(self.experts.iter().take(1).flatten().chain(own.map(|(_, matrix)| matrix)))
    }

    fn unsupported(&self) -> Option<String> {
        let (top_k, count) = (self.router.top_k, self.experts.len());
        (count > MAX_EXPERTS || top_k > MAX_TOP_K).then(|| {
            format!("the GPU kernels route to at most {MAX_TOP_K} of {MAX_EXPERTS} experts, not {top_k} of {count}")
        })
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        lower_moe(to, self, None)
    }
}

/// `norm` is the op that follows, if that is fused into the combine.
pub fn lower_moe(to: &mut Lowering, op: &model::Moe, norm: Option<&model::Norm>) -> Launcher {
    let wait = if to.variant == Variant::TensorStreamWait { Wait::InStream } else { Wait::InKernel };
    let moe = Moe::new(to.b, to.variant.engine(), wait, op, norm, to.map, to.moe_layers);
    let (input, width) = (to.b.buffer(op.routed_by()), op.router.weights.cols);
    // Named in any case, since a release embeds the kernels of single ops.
    let prefetch = [sized("moe/expert_prefetch_plan.cu", op), Spec::new("moe/expert_prefetch_copy.cu")];
    let prefetch = prefetch.map(|spec| to.b.kernel(spec));
    if let Some(before) = to.last_moe.replace(Predecessor { input, width, next: moe.next.clone() })
        && before.width == width
        && moe.can_prefetch(to.map)
    {
        before.next.get_or_init(|| Prefetch::new(to.map, &moe.scores, moe.plan_args, before.input, prefetch));
    }
    to.moe_layers += 1;
    Box::new(move |queue, step, experts| moe.launch(queue, step, experts))
}

/// The last layer that was lowered, as the next one needs it.
pub struct Predecessor {
    /// Its router's input.
    input: Ptr<Bf16>,
    width: usize,
    next: Arc<OnceLock<Prefetch>>,
}

fn sized(file: &'static str, op: &model::Moe) -> Spec {
    Spec::new(file).define("EXPERTS", op.experts.len().next_power_of_two().max(32))
}

/// One block, with a thread for each expert and as far as possible a warp for each token.
pub fn plan_config(route: &RouteArgs) -> LaunchConfig {
    let threads = route.experts.max(32 * route.tokens).next_multiple_of(32).clamp(256, 1024);
    LaunchConfig::new([1, 1, 1], threads as usize, 0)
}

/// How the device waits for the CPU's share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The kernel that sums the results spins on the flag, and only if the CPU has work.
    InKernel,
    /// The stream waits on the flag.
    InStream,
}

pub struct Moe {
    layer: usize,
    scores: Gemms,
    shared: Option<Ffn>,
    routed: Ffn,
    plan: Kernel,
    plan_args: PlanArgs,
    route: Kernel,
    work_list: Option<WorkList>,
    combine: Norm,
    wait: Wait,
    has_slots: bool,
    /// The prefetch of the next layer's experts, if that has one.
    next: Arc<OnceLock<Prefetch>>,
}

impl Moe {
    /// `norm` is the op that follows, if it is to be done in the same kernel as the sum.
    pub fn new(
        b: &mut Builder,
        engine: Engine,
        wait: Wait,
        op: &model::Moe,
        norm: Option<&model::Norm>,
        map: &Map,
        layer: usize,
    ) -> Self {
        let (count, width, input) = (op.experts.len(), op.experts[0].down.rows, b.buffer(op.input));
        let scorers: Vec<_> = [&op.router.weights].into_iter().chain(op.shared_gate()).collect();
        // Padded for a GEMM's vector stores.
        let stride = (count + scorers.len() - 1).next_multiple_of(4);
        let route = RouteArgs {
            scores: b.scratch_rows(stride),
            routes: b.scratch_rows(op.router.top_k),
            pairs: b.scratch_rows(count),
            counts: map.counts,
            selection_bias: op.router.selection_bias.as_ref().map(|bias| b.vector(bias)).unwrap_or_default(),
            expert_scales: op.router.expert_scales.as_ref().map(|scales| b.vector(scales)).unwrap_or_default(),
            score_stride: stride as u32,
            tokens: 0,
            experts: count as u32,
            top_k: op.router.top_k as u32,
            normalize: op.router.normalize.into(),
            is_sigmoid: (op.router.scoring == Scoring::Sigmoid).into(),
            groups: op.router.groups.map_or(0, |groups| groups.count as u32),
            kept_groups: op.router.groups.map_or(0, |groups| groups.kept as u32),
            scale: op.router.scale,
        };
        let state_field = |offset| map.state.cast::<u8>().at(offset).cast();
        let mut combine = Combine {
            routes: route.routes,
            results: b.scratch_rows(op.router.top_k * width),
            cpu_results: map.mailbox.outputs,
            flag: if wait == Wait::InKernel { map.mailbox.flag } else { Ptr::default() },
            combined: if map.offloaded {
                state_field(offset_of!(PlanState, prefetch) + offset_of!(PrefetchState, combined))
            } else {
                Ptr::default()
            },
            shared_gate: op.shared_gate().map_or(Ptr::default(), |_| route.scores.at(count)),
            gate_stride: stride as u32,
            top_k: op.router.top_k as u32,
            scale: op.scale,
            ..Combine::default()
        };
        let shared = op.shared.as_ref().map(|shared| {
            combine.shared = b.scratch_rows(width);
            Ffn::new(b, engine, &shared.mlp, input, Output::bf16(combine.shared, width))
        });

        let place = &map.layers[layer];
        let mut routed = Ffn::routed(b, engine, op, place.matrices, input, Output::bf16(combine.results, width));
        routed.down.args.fetches_ended = state_field(offset_of!(PlanState, fetches_ended));
        let class = &map.classes[place.class];
        let plan = PlanArgs {
            route,
            cache: map.cache,
            mailbox: map.mailbox,
            state: map.state,
            window: map.elastic_args.windows.at(place.class),
            list: b.scratch(count + MAX_DECODE * op.router.top_k / MIN_ITEM_TOKENS),
            scales: place.scales,
            input,
            guesses: map.lookahead.guesses,
            scales_per_expert: place.scales_per_expert as u32,
            layer: layer as u32,
            first_expert: place.first_expert as u32,
            width: op.experts[0].up.cols as u32,
            hybrid: (place.strategy == Strategy::Hybrid).into(),
            evicts: (class.slots < class.experts || class.is_elastic && b.config.elastic_pages > 0).into(),
            flush_flag: (wait == Wait::InStream).into(),
            expert_bytes: place.bytes as f32,
            ..PlanArgs::default()
        };
        let bias = op.router.bias.as_ref().map(|bias| bias.iter().copied().chain([0.0]).collect());
        Self {
            layer,
            work_list: WorkList::new(b, map, layer, &route, &routed),
            scores: Gemms::new(
                b,
                engine,
                &scorers,
                bias.as_ref(),
                b.buffer(op.routed_by()),
                Output::f32(route.scores, stride),
            ),
            shared,
            routed,
            plan: b.kernel(sized("moe/expert_cache_plan.cu", op)),
            plan_args: plan,
            route: b.kernel(sized("moe/router_top_k.cu", op)),
            combine: Norm::build(b, engine != Engine::Portable, Some(combine), b.buffer(op.out), width, norm),
            wait,
            has_slots: class.slots > 0,
            next: Arc::default(),
        }
    }

    /// Whether its experts can be missed and fetched, in the same steps as the layer before it runs.
    fn can_prefetch(&self, map: &Map) -> bool {
        let [before, layer] = [&map.layers[self.layer - 1], &map.layers[self.layer]];
        let has_cache = self.has_slots && self.plan_args.evicts != 0 && layer.may_be_pinned();
        has_cache && !before.drafts && !layer.drafts
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step, experts: &mut ExpertCache) -> Result<()> {
        let prefetch = self.next.get().filter(|_| queue.can_fork());
        prefetch.map_or(Ok(()), |prefetch| prefetch.score(queue, step))?;
        // The shared expert runs beside the router and the plan, which leave most of the device idle.
        if let Some(shared) = self.shared.as_ref().filter(|_| step.is_decode()) {
            queue.fork(Branch::SharedExpert, |queue| {
                shared.up.dense(queue, step.tokens, Pdl::PrefetchWeights)?;
                shared.down.dense(queue, step.tokens, Pdl::PrefetchWeights)
            })?;
        }
        self.scores.each().try_for_each(|(gemm, pdl)| gemm.router(queue, step.tokens, pdl))?;
        let route = RouteArgs { tokens: step.tokens as u32, ..self.plan_args.route };
        let may_use_cpu = if step.is_decode() {
            self.plan_on_device(queue, step, route, prefetch)?;
            experts.decode_may_use_cpu(self.layer)
        } else if let Some(work_list) = &self.work_list {
            self.list_on_device(queue, route, work_list).map(|()| false)?
        } else {
            self.plan_on_host(queue, route, experts)?
        };
        if may_use_cpu && self.wait == Wait::InStream {
            queue.await_word(self.plan_args.mailbox.flag, FLAG_IDLE)?;
        }
        if step.is_decode() && self.has_slots && experts.has_unpinned(self.layer) {
            let PlanArgs { state, mailbox, .. } = self.plan_args;
            let to_at = state.cast::<u8>().at(offset_of!(PlanState, fill)).cast();
            let flag = if self.wait == Wait::InKernel { mailbox.flag } else { Ptr::default() };
            let bytes = experts.map.layers[self.layer].bytes as u64;
            queue.copy_with(CopyArgs { to: Ptr::default(), to_at, flag, from: mailbox.staged, bytes })?;
        }
        queue.join(Branch::SharedExpert)?;
        queue.join(Branch::PrefetchPlan)?;
        self.combine.launch(queue, step.tokens)
    }

    fn plan_on_device(
        &self,
        queue: &mut Queue,
        step: &Step,
        route: RouteArgs,
        prefetch: Option<&Prefetch>,
    ) -> Result<()> {
        let (tokens, count, pairs) = (step.tokens, route.experts as usize, step.tokens * route.top_k as usize);
        let usual_tokens = pairs.div_ceil(count);
        // An expert with more tokens than this takes several entries, so that it does not end last.
        let item_tokens = usual_tokens.next_power_of_two().clamp(MIN_ITEM_TOKENS, 32);
        let items = pairs.min(count + if tokens > item_tokens { pairs / item_tokens } else { 0 });
        let sizes = PlanArgs { list_length: items as u32, item_tokens: item_tokens as u32, ..self.plan_args };
        queue.launch(self.plan, plan_config(&route), &PlanArgs { route, costs: step.costs, ..sizes })?;
        prefetch.map_or(Ok(()), |prefetch| prefetch.plan(queue, step))?;
        queue.join(Branch::PrefetchCopy)?;
        prefetch.map_or(Ok(()), |prefetch| prefetch.copy(queue))?;
        if !self.has_slots {
            queue.barrier();
            return Ok(());
        }
        self.routed.up.grouped_gemv(queue, sizes.list, items, usual_tokens, Pdl::WaitFirst)?;
        self.routed.down.grouped_gemv(queue, sizes.list, items, usual_tokens, Pdl::PrefetchWeights)
    }

    fn launch_route(&self, queue: &mut Queue, route: RouteArgs) -> Result<()> {
        queue.launch(self.route, LaunchConfig::new([(route.tokens as usize).div_ceil(4), 1, 1], 128, 0), &route)
    }

    /// Prefill through resident experts. As in decode, the shared expert runs beside the router.
    fn list_on_device(&self, queue: &mut Queue, route: RouteArgs, work_list: &WorkList) -> Result<()> {
        let tokens = route.tokens as usize;
        self.shared.iter().try_for_each(|shared| shared.up.dense(queue, tokens, Pdl::Independent))?;
        self.launch_route(queue, route)?;
        self.shared.iter().try_for_each(|shared| shared.down.dense(queue, tokens, Pdl::Independent))?;
        work_list.launch(queue, tokens, &self.routed)
    }

    /// Returns whether the CPU has a share.
    fn plan_on_host(&self, queue: &mut Queue, route: RouteArgs, experts: &mut ExpertCache) -> Result<bool> {
        let tokens = route.tokens as usize;
        self.launch_route(queue, route)?;
        experts.request_counts(queue, self.layer)?;
        if let Some(shared) = &self.shared {
            shared.up.dense(queue, tokens, Pdl::PrefetchWeights)?;
            shared.down.dense(queue, tokens, Pdl::PrefetchWeights)?;
        }
        let PlanArgs { mailbox, input, width, .. } = self.plan_args;
        let post = PostArgs {
            mailbox,
            pairs: route.pairs,
            routes: route.routes,
            input,
            tokens: route.tokens,
            width,
            top_k: route.top_k,
            ..PostArgs::default()
        };
        let used_cpu = experts.run_layer(queue, self.layer, tokens, post, &self.routed)?;
        queue.barrier();
        Ok(used_cpu)
    }
}
