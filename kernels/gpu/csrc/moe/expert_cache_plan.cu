// Plans one layer of a decode step, in one block: routes the tokens, looks their experts up in the cache, and shares
// the misses between the bus and the CPU. It leaves a list of work for the product kernels, pulls first so that the
// bus starts at once, and posts the CPU's share in the mailbox.
//
// An expert is worth its uses, cached or not, each halved for every half-life since. Its heat is the time at which that
// worth falls to 1, which changes only when it is used. A miss takes the slot of the coldest among a window of slots.
#include "route.cuh"

// Slots that each thread looks at, and the half-lives that a heat can lie ahead or behind.
constexpr u32 LOOKS = 4, HEAT_RANGE = 16 * HALF_LIFE;

struct Plan {
    u32 counts[EXPERTS];
    // Missing experts as found, under their priorities, and then in that order.
    u32 found[EXPERTS], missing[EXPERTS];
    u32 victims[EXPERTS], first_cpu_row[EXPERTS];
    // Each thread's coldest slot and its owner, and the warmth and thread that it is ranked by.
    u32 cold_slots[1024], cold_owners[1024], cold_ranks[1024];
    u32 hits, misses, pinned_misses, pulls, staged;
};

// From 0 for an expert long unused. The clock wraps, so a heat too far ahead is one from long ago.
DEVICE u32 warmth(u32 heat, u32 now) { return heat - now + HEAT_RANGE < 2 * HEAT_RANGE ? heat - now + HEAT_RANGE : 0; }

DEVICE u32 heated(u32 heat, u32 now, u32 uses) {
    float worth = exp2f(((float)warmth(heat, now) - HEAT_RANGE) / HALF_LIFE) + uses;
    return now + min((u32)(log2f(worth) * HALF_LIFE + 0.5f), HEAT_RANGE - 1);
}

// Threads look at different slots, so there are always enough to choose from if the cache has them.
DEVICE void find_coldest(const PlanArgs& args, Plan& plan, Window window, u32 now) {
    u32 slots[LOOKS], owners[LOOKS], heats[LOOKS], best = NONE, count = window.end - window.first;
    if (threadIdx.x < count && args.evicts) {
        UNROLL for (int i = 0; i < LOOKS; i++) {
            u32 offset = threadIdx.x + i * blockDim.x;
            slots[i] = window.first + (window.hand + (offset < count ? offset : threadIdx.x)) % count;
            owners[i] = args.cache.owners[slots[i]];
        }
        UNROLL for (int i = 0; i < LOOKS; i++) heats[i] = args.cache.heat[owners[i]];
        UNROLL for (int i = 0; i < LOOKS; i++) {
            u32 rank = warmth(heats[i], now) << 10 | threadIdx.x;
            if (rank < best) best = rank, plan.cold_slots[threadIdx.x] = slots[i], plan.cold_owners[threadIdx.x] = owners[i];
        }
    }
    plan.cold_ranks[threadIdx.x] = best;
}

DEVICE Work work_for(const PlanArgs& args, u32 expert, u32 count, u64 slot, u64 source) {
    return {(u8*)slot, (u8*)source, args.scales + (u64)expert * args.scales_per_expert, args.route.pairs,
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

// One warp gives the coldest slots to the first `wanted` misses, and returns how many it found.
DEVICE u32 evict(const PlanArgs& args, Plan& plan, u32 wanted) {
    u32 taken = 0;
    for (; taken < wanted; taken++) {
        u32 coldest = NONE;
        _Pragma("unroll 8") for (u32 i = LANE; i < blockDim.x; i += 32) coldest = min(coldest, plan.cold_ranks[i]);
        coldest = ~warp_max(~coldest);
        if (coldest == NONE) break;
        u32 thread = coldest % 1024, slot = plan.cold_slots[thread], expert = args.first_expert + plan.missing[taken];
        if (thread % 32 != (u32)LANE) continue;
        plan.cold_ranks[thread] = NONE;
        plan.victims[taken] = slot;
        args.cache.slot_of[plan.cold_owners[thread]] = NONE;
        args.cache.slot_of[expert] = slot;
        args.cache.owners[slot] = expert;
    }
    return taken;
}

// One warp settles what becomes of each miss.
DEVICE void share_misses(const PlanArgs& args, Plan& plan, const Costs& costs, float credit, Window window) {
    u32 wanted = args.hybrid ? best_split(args, plan, costs) : plan.pinned_misses;
    // Every miss earns a share of a fill, so the cache follows the workload even where the CPU is always faster.
    credit = fminf(credit + plan.misses * costs.fill_share, 2.0f);
    if (!wanted && credit >= 1) wanted = 1;
    u32 taken = evict(args, plan, wanted);
    if (LANE) return;
    if (taken) args.window->hand = (window.hand + LOOKS * blockDim.x) % (window.end - window.first);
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
    u32 expert = threadIdx.x, slot = NONE, heat = 0;
    Window window = *args.window;
    u64 address = 0;
    if (expert < args.route.experts) {
        plan.counts[expert] = 0;
        sources[expert] = args.cache.sources[args.first_expert + expert];
        slot = args.cache.slot_of[args.first_expert + expert];
        heat = args.cache.heat[args.first_expert + expert];
        if (slot != NONE) address = args.cache.addresses[slot];
    }
    if (threadIdx.x == 0) plan.hits = plan.misses = plan.pinned_misses = plan.pulls = plan.staged = 0;
    PlanState before = *args.state;
    Costs costs = *args.costs;
    find_coldest(args, plan, window, costs.now);
    __syncthreads();
    begin();

    for (u32 token = WARP; token < args.route.tokens; token += blockDim.x / 32) route_token(args.route, token, plan.counts);
    __syncthreads();
    u32 count = expert < args.route.experts ? plan.counts[expert] : 0;
    if (count && slot != NONE) {
        args.list[args.list_length - 1 - atomicAdd(&plan.hits, 1u)] = work_for(args, expert, count, address, 0);
    } else if (count) {
        // Pulling pays best for pinned experts, then for those with more tokens, then for warmer ones.
        u32 priority = (sources[expert] ? 1u << 31 : 0) | count << 23 | warmth(heat, costs.now) * 8192 / (2 * HEAT_RANGE) << 10;
        plan.found[atomicAdd(&plan.misses, 1u)] = priority | expert;
        if (sources[expert]) atomicAdd(&plan.pinned_misses, 1u);
    }
    if (count) args.cache.heat[args.first_expert + expert] = heated(heat, costs.now, count);
    if (plan.cold_ranks[threadIdx.x] != NONE) {
        u32 local = plan.cold_owners[threadIdx.x] - args.first_expert;
        if (local < args.route.experts && plan.counts[local]) plan.cold_ranks[threadIdx.x] = NONE;
    }
    __syncthreads();

    if (plan.misses) {
        if (threadIdx.x < plan.misses) {
            u32 mine = plan.found[threadIdx.x], rank = 0;
            for (u32 i = 0; i < plan.misses; i++) rank += plan.found[i] > mine;
            plan.missing[rank] = mine % 1024;
        }
        __syncthreads();
        if (WARP == 0) share_misses(args, plan, costs, before.credit, window);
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
