// Plans one layer of a decode step, in one block: routes the tokens, looks their experts up in the cache, and shares
// the misses between the bus and the CPU. It leaves a list of work for the product kernels, pulls first so that the
// bus starts at once, and posts the CPU's share in the mailbox.
#include "route.cuh"

struct Plan {
    u32 counts[EXPERTS];
    // Missing experts as found, and then in the order in which pulling pays best.
    u32 found[EXPERTS], missing[EXPERTS];
    u32 victims[EXPERTS], first_cpu_row[EXPERTS];
    u32 hits, misses, pinned_misses, pulls, staged;
};

DEVICE Work work_for(const PlanArgs& args, u32 expert, u32 count, u64 slot, u64 source) {
    return {(u8*)slot, (const u8*)source, args.scales + (u64)expert * args.scales_per_expert, args.route.pairs,
            expert * args.route.tokens, count};
}

// How many of the misses to pull so that bus and CPU finish soonest.
DEVICE u32 best_split(const PlanArgs& args, const Plan& plan, const Costs& costs) {
    float cpu = costs.cpu_start, best_time = 1e30f;
    u32 best = 0;
    for (u32 pulls = plan.misses + 1; pulls--;) {
        if (pulls < plan.misses) cpu += args.expert_bytes * costs.cpu_byte * (1 + costs.cpu_extra_token * (plan.counts[plan.missing[pulls]] - 1));
        float time = fmaxf(pulls * args.expert_bytes * costs.pull_byte, pulls < plan.misses ? cpu : 0.0f);
        if (pulls <= plan.pinned_misses && time < best_time) best_time = time, best = pulls;
    }
    return best;
}

// One warp takes slots for the first `wanted` misses by the clock algorithm, and returns how many it found: the hand
// cools the slots that it passes and takes those already cold, but never one that this layer uses.
DEVICE u32 evict(const PlanArgs& args, Plan& plan, u32 wanted, u32 hand) {
    const Cache& cache = args.cache;
    u32 taken = 0, window = min(32u, args.slots);
    for (u32 seen = 0; taken < wanted && seen < (MAX_HEAT + 1) * args.slots + window; seen += window) {
        bool looking = (u32)LANE < window;
        u32 slot = args.first_slot + (hand + LANE) % args.slots, owner = cache.owners[slot], heat = cache.heat[slot];
        u32 local = owner - args.first_expert;
        bool in_use = local < args.route.experts && plan.counts[local], cold = looking && !heat && !in_use;
        u32 colds = ballot(cold), rank = taken + __popc(colds & ((1u << LANE) - 1));
        bool reached = looking && rank < wanted;
        if (reached && cold) {
            cache.slot_of[owner] = NONE;
            cache.slot_of[args.first_expert + plan.missing[rank]] = slot;
            cache.owners[slot] = args.first_expert + plan.missing[rank];
            cache.heat[slot] = NEW_HEAT;
            plan.victims[rank] = slot;
        } else if (reached && heat && !in_use) {
            cache.heat[slot] = heat - 1;
        }
        hand = (hand + __popc(ballot(reached))) % args.slots;
        taken = min(wanted, taken + __popc(colds));
        __syncwarp();
    }
    if (LANE == 0) *args.hand = hand;
    return taken;
}

// One warp settles what becomes of each miss.
DEVICE void share_misses(const PlanArgs& args, Plan& plan, const Costs& costs, float credit, u32 hand) {
    u32 wanted = args.hybrid ? best_split(args, plan, costs) : plan.pinned_misses;
    // Every miss earns a share of a fill, so the cache follows the workload even where the CPU is always faster.
    credit = fminf(credit + plan.misses * costs.fill_share, 2.0f);
    if (!wanted && credit >= 1) wanted = 1;
    u32 taken = args.slots ? evict(args, plan, wanted, hand) : 0;
    if (LANE) return;
    args.state->credit = fmaxf(credit - taken, 0.0f);
    // An unpinned expert is computed by the CPU, which also leaves a copy where the device can reach it.
    plan.pulls = min(taken, plan.pinned_misses);
    plan.staged = taken > plan.pulls;
    for (u32 i = plan.pulls, row = 0; i < plan.misses; row += plan.counts[plan.missing[i++]]) plan.first_cpu_row[i] = row;
}

DEVICE void post_to_cpu(const PlanArgs& args, const Plan& plan) {
    const Mailbox& mailbox = args.mailbox;
    copy_bytes((u8*)mailbox.inputs, (const u8*)args.input, 2ull * args.route.tokens * args.width, threadIdx.x, blockDim.x);
    for (u32 i = plan.pulls + WARP; i < plan.misses; i += blockDim.x / 32) {
        u32 expert = plan.missing[i], count = plan.counts[expert];
        if (LANE == 0) mailbox.tasks[2 * (i - plan.pulls)] = expert, mailbox.tasks[2 * (i - plan.pulls) + 1] = count;
        for (u32 j = LANE; j < count; j += 32) {
            u32 pair = args.route.pairs[expert * args.route.tokens + j], row = plan.first_cpu_row[i] + j;
            mailbox.input_rows[row] = pair / args.route.top_k;
            args.route.routes[pair].cpu_row = row;
        }
    }
    if (threadIdx.x == 0) *(uint4*)mailbox.job = make_uint4(args.layer, plan.misses - plan.pulls, plan.staged, 0);
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();
    *(volatile u32*)mailbox.flag = FLAG_POSTED;
    if (args.flush_flag) __threadfence_system();
}

// Adds the time that the previous layer's pulls took, if they outweighed its other work, and starts timing this one's.
DEVICE void keep_books(const PlanArgs& args, const Plan& plan, PlanState before) {
    PlanState& state = *args.state;
    if (before.timed_bytes && before.pulls_ended > before.pulls_began) {
        atomicAdd(&state.totals.timed_bytes, before.timed_bytes);
        atomicAdd(&state.totals.timed_nanoseconds, before.pulls_ended - before.pulls_began);
    }
    u64 bytes = plan.pulls * (u64)args.expert_bytes;
    state.timed_bytes = 16 * plan.pulls >= plan.hits ? bytes : 0;
    state.pulls_began = nanoseconds();
    state.fill = plan.staged ? args.cache.addresses[plan.victims[0]] : 0;
    atomicAdd(&state.totals.hits, (u64)plan.hits);
    atomicAdd(&state.totals.pulls, (u64)plan.pulls + plan.staged);
    atomicAdd(&state.totals.pulled_bytes, bytes + plan.staged * (u64)args.expert_bytes);
}

// A thread for each expert, at least.
KERNEL(1024, 1, PlanArgs) {
    __shared__ Plan plan;
    __shared__ u64 sources[EXPERTS];
    // Only earlier plans change these tables, and they are over.
    u32 expert = threadIdx.x, slot = NONE, heat = 0, hand = *args.hand;
    u64 address = 0;
    if (expert < args.route.experts) {
        plan.counts[expert] = 0;
        sources[expert] = args.cache.sources[args.first_expert + expert];
        slot = args.cache.slot_of[args.first_expert + expert];
        if (slot != NONE) address = args.cache.addresses[slot], heat = args.cache.heat[slot];
    }
    if (threadIdx.x == 0) plan.hits = plan.misses = plan.pinned_misses = plan.pulls = plan.staged = 0;
    PlanState before = *args.state;
    Costs costs = *args.costs;
    __syncthreads();
    begin();

    for (u32 token = WARP; token < args.route.tokens; token += blockDim.x / 32) route_token(args.route, token, plan.counts);
    __syncthreads();
    u32 count = expert < args.route.experts ? plan.counts[expert] : 0;
    if (count && slot != NONE) {
        args.list[args.list_length - 1 - atomicAdd(&plan.hits, 1u)] = work_for(args, expert, count, address, 0);
        args.cache.heat[slot] = min(heat + 1, MAX_HEAT);
    } else if (count) {
        plan.found[atomicAdd(&plan.misses, 1u)] = expert;
        if (sources[expert]) atomicAdd(&plan.pinned_misses, 1u);
    }
    __syncthreads();

    if (plan.misses) {
        if (threadIdx.x < plan.misses) {
            // Pinned experts first, then those with more tokens; the hand stirs the rest so that no id is favoured.
            auto priority = [&](u32 e) { return (sources[e] ? 1u << 31 : 0) | plan.counts[e] << 10 | (e * 619 + hand * 233) % 1024; };
            u32 mine = priority(plan.found[threadIdx.x]), rank = 0;
            for (u32 i = 0; i < plan.misses; i++) rank += priority(plan.found[i]) > mine;
            plan.missing[rank] = plan.found[threadIdx.x];
        }
        __syncthreads();
        if (WARP == 0) share_misses(args, plan, costs, before.credit, hand);
        __syncthreads();
    }
    if (threadIdx.x < plan.pulls) {
        u32 pulled = plan.missing[threadIdx.x];
        args.list[threadIdx.x] = work_for(args, pulled, plan.counts[pulled], args.cache.addresses[plan.victims[threadIdx.x]], sources[pulled]);
    } else if (threadIdx.x < args.list_length - plan.hits) {
        args.list[threadIdx.x].count = 0;
    }
    if (threadIdx.x == blockDim.x - 1) keep_books(args, plan, before);
    if (plan.pulls < plan.misses) post_to_cpu(args, plan);
}
