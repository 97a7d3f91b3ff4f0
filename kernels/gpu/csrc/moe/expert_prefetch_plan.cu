// Expert prefetch by router lookahead, in one block. The scores are those that a layer's router gives the input of the
// layer before. Of the experts that they choose and the cache lacks, the surest get slots, as many as PCIe can bring
// while it would be idle. expert_prefetch_copy.cu follows, and the layer's own plan finds them cached.
#include "moe/eviction.cuh"
#include "moe/router.cuh"

// With guesses that are right less often than this, the experts that they evict are worth more.
constexpr float MIN_PRECISION = 0.3f;

struct Lookahead {
    // For each expert, a sum over the tokens of how far it stands above the last that they choose.
    u32 votes[EXPERTS];
    // Of the pinned experts that should miss, and otherwise 0.
    u32 priorities[EXPERTS];
    Candidates candidates;
};

// A fetch that outlasts the idle time by a share x of its own gains 1 − x if it is right, and loses x if not. Nor may
// it end later than the CPU would with the misses that are left.
DEVICE u32 affordable_fetches(const PlanArgs& args, const Costs& costs, float idle, float precision, u32 misses) {
    u32 fetches = 0;
    for (; precision >= MIN_PRECISION && fetches < min(misses, MAX_PREFETCHES); fetches++) {
        float fetch = args.expert_bytes * costs.fetch_byte;
        float cpu = costs.cpu_start + (misses - fetches) * args.expert_bytes * costs.cpu_byte;
        if ((fetches + 1) * fetch - idle > precision * (args.hybrid ? fminf(fetch, cpu) : fetch))
            break;
    }
    return fetches;
}

// One warp takes the best guesses in turn.
DEVICE void list_fetches(const PrefetchPlanArgs& args, Lookahead& ahead, const Costs& costs, PrefetchState state,
                         EvictionWindow window, u32 misses) {
    const PlanArgs& plan = args.plan;
    float idle = state.layer_ends - state.pcie_free + state.between_layers;
    u32 affordable = affordable_fetches(plan, costs, idle, 1 - state.wrong_share, misses);
    u32 fetches = 0;
    // The surest guess is judged even if nothing is fetched, so that the precision stays known.
    for (; fetches < max(affordable, 1u); fetches++) {
        u32 best = 0;
        for (u32 i = LANE; i < plan.route.experts; i += 32)
            best = max(best, ahead.priorities[i]);
        best = warp_max(best);
        if (!best)
            break;
        u32 guess = best % 1024;
        u32 slot = affordable ? evict(plan, ahead.candidates, guess) : NONE;
        if (guess % 32 == (u32)LANE) {
            ahead.priorities[guess] = 0;
            plan.guesses[guess] = slot == NONE ? GUESSED : PREFETCHED;
        }
        if (slot == NONE)
            break;
        if (LANE == 0)
            args.list[fetches] = {(u8*)plan.cache.addresses[slot], (u8*)plan.cache.sources[plan.first_expert + guess],
                                  plan.state->fetched_kib ? state.pcie_free : 0};
    }
    if (LANE)
        return;
    args.list[fetches].source = nullptr;
    if (!fetches)
        return;
    advance_hand(plan, window);
    u64 bytes = fetches * (u64)plan.expert_bytes;
    plan.state->prefetch.copy_began = max(state.pcie_free, nanoseconds());
    plan.state->prefetch.copy_time = bytes * costs.fetch_byte;
    plan.state->pinned_credit = fmaxf(plan.state->pinned_credit - fetches, 0.0f);
    atomicAdd(&plan.state->totals.fetched_bytes, bytes);
}

// A thread for each expert, at least.
KERNEL(expert_prefetch_plan, 1024, 1, PrefetchPlanArgs) {
    __shared__ Lookahead ahead;
    const PlanArgs& plan = args.plan;
    u32 expert = threadIdx.x;
    bool is_absent = false;
    u32 priority = 0;
    EvictionWindow window = *plan.window;
    Costs costs = *plan.costs;
    PrefetchState state = plan.state->prefetch;
    if (expert < plan.route.experts) {
        u32 index = plan.first_expert + expert;
        is_absent = plan.cache.slot_of[index] == NONE;
        if (plan.cache.sources[index])
            priority = 1u << 31 | coarse_score(plan.cache.lfu_score[index], costs.now) << 10 | expert;
        ahead.votes[expert] = 0;
    }
    find_candidates(plan, ahead.candidates, window, costs.now);
    __syncthreads();
    for (u32 token = WARP; token < plan.route.tokens; token += blockDim.x / 32) {
        RouterKeys keys = load_keys(plan.route, token);
        Choice choice = take_best(keys, plan.route.top_k);
        if ((u32)LANE < plan.route.top_k)
            atomicAdd(ahead.votes + choice.expert, plan.route.top_k - LANE);
    }
    __syncthreads();
    bool will_miss = is_absent && ahead.votes[expert];
    if (expert < plan.route.experts)
        ahead.priorities[expert] = will_miss && priority ? priority | min(ahead.votes[expert], 255u) << 23 : 0;
    spare_needed(plan, ahead.candidates, ahead.votes);
    if (ahead.candidates.owners[threadIdx.x] - args.running_first < plan.first_expert - args.running_first)
        ahead.candidates.ranks[threadIdx.x] = NONE;
    u32 misses = __syncthreads_count(will_miss);
    if (WARP == 0)
        list_fetches(args, ahead, costs, state, window, misses);
}
