// MoE routing, expert cache lookup and eviction for one layer of a decode step, in one block. It splits the misses
// between H2D fetches and the CPU. It leaves a list of work for the grouped GEMMs, with the fetches first so that PCIe
// starts at once and the unused entries last, and posts the CPU's share in the mailbox.
//
// The eviction policy is LFU with exponential decay, which counts an expert's uses whether it is cached or not. A score
// is stored as the time at which that count decays to 1, so only a use writes it. A miss evicts the lowest score in a
// window of slots, which moves on like a clock's hand.
#include "moe/router.cuh"

// Slots that each thread looks at, and the half-lives that a score can lie ahead or behind.
constexpr u32 SLOTS_PER_THREAD = 4;
constexpr u32 SCORE_RANGE = 16 * HALF_LIFE;

struct Plan {
    u32 counts[EXPERTS];
    // Missing experts as found, under their priorities, and then in that order.
    u32 found[EXPERTS], missing[EXPERTS];
    u32 victims[EXPERTS], first_cpu_row[EXPERTS];
    // Each thread's lowest-scoring slot and its owner, and the score and thread that it is ranked by.
    u32 candidate_slots[1024], candidate_owners[1024], candidate_ranks[1024];
    u32 hits, misses, pinned_misses, fetches, staged;
};

// A score relative to now, from 0 for an expert long unused. The clock wraps, so a score too far ahead is one from long
// ago.
DEVICE u32 decayed_score(u32 lfu_score, u32 now) {
    return lfu_score - now + SCORE_RANGE < 2 * SCORE_RANGE ? lfu_score - now + SCORE_RANGE : 0;
}

DEVICE u32 score_after_use(u32 lfu_score, u32 now, u32 uses) {
    float frequency = exp2f(((float)decayed_score(lfu_score, now) - SCORE_RANGE) / HALF_LIFE) + uses;
    return now + min((u32)(log2f(frequency) * HALF_LIFE + 0.5f), SCORE_RANGE - 1);
}

// Threads look at different slots, so there are always enough to choose from if the cache has them.
DEVICE void find_eviction_candidates(const PlanArgs& args, Plan& plan, EvictionWindow window, u32 now) {
    u32 slots[SLOTS_PER_THREAD];
    u32 owners[SLOTS_PER_THREAD];
    u32 lfu_scores[SLOTS_PER_THREAD];
    u32 best = NONE;
    u32 count = window.end - window.first;
    if (threadIdx.x < count && args.evicts) {
        UNROLL
        for (int i = 0; i < SLOTS_PER_THREAD; i++) {
            u32 offset = threadIdx.x + i * blockDim.x;
            slots[i] = window.first + (window.hand + (offset < count ? offset : threadIdx.x)) % count;
            owners[i] = args.cache.owners[slots[i]];
        }
        UNROLL
        for (int i = 0; i < SLOTS_PER_THREAD; i++)
            lfu_scores[i] = args.cache.lfu_score[owners[i]];
        UNROLL
        for (int i = 0; i < SLOTS_PER_THREAD; i++) {
            u32 rank = decayed_score(lfu_scores[i], now) << 10 | threadIdx.x;
            if (rank < best) {
                best = rank;
                plan.candidate_slots[threadIdx.x] = slots[i];
                plan.candidate_owners[threadIdx.x] = owners[i];
            }
        }
    }
    plan.candidate_ranks[threadIdx.x] = best;
}

DEVICE Work work_for(const PlanArgs& args, u32 expert, u32 count, u64 slot, u64 source) {
    return {(u8*)slot,
            (u8*)source,
            args.scales + (u64)expert * args.scales_per_expert,
            args.route.pairs,
            expert * args.route.tokens,
            count};
}

// How many of the misses to fetch so that PCIe and the CPU finish soonest.
DEVICE u32 best_split(const PlanArgs& args, const Plan& plan, const Costs& costs, bool stages) {
    // Staging an expert takes the CPU about as long as computing it.
    float cpu = costs.cpu_start + stages * args.expert_bytes * costs.cpu_byte;
    float best_time = 1e30f;
    u32 best = 0;
    for (u32 fetches = plan.misses + 1; fetches--;) {
        if (fetches < plan.misses) {
            u32 tokens = plan.counts[plan.missing[fetches]];
            cpu += args.expert_bytes * (costs.cpu_byte + costs.cpu_extra_byte * (tokens - 1));
        }
        float device = 0;
        if (fetches + stages)
            device = costs.fetch_start +
                     args.expert_bytes * ((fetches + stages) * costs.fetch_byte + plan.hits * costs.hit_byte);
        float time = fmaxf(device, fetches < plan.misses ? cpu : 0.0f);
        if (fetches <= plan.pinned_misses && time < best_time) {
            best_time = time;
            best = fetches;
        }
    }
    return best;
}

// One warp gives the lowest-scoring slots to the first `fetches` misses, and then to the first unpinned one if the CPU
// `stages` it. Returns how many it found.
DEVICE u32 evict(const PlanArgs& args, Plan& plan, u32 fetches, bool stages) {
    u32 taken = 0;
    for (; taken < fetches + stages; taken++) {
        u32 expert = args.first_expert + plan.missing[taken < fetches ? taken : plan.pinned_misses];
        u32 lowest = NONE;
        _Pragma("unroll 8")
        for (u32 i = LANE; i < blockDim.x; i += 32)
            lowest = min(lowest, plan.candidate_ranks[i]);
        lowest = ~warp_max(~lowest);
        if (lowest == NONE)
            break;
        u32 thread = lowest % 1024;
        u32 slot = plan.candidate_slots[thread];
        if (thread % 32 != (u32)LANE)
            continue;
        plan.candidate_ranks[thread] = NONE;
        plan.victims[taken] = slot;
        args.cache.slot_of[plan.candidate_owners[thread]] = NONE;
        args.cache.slot_of[expert] = slot;
        args.cache.owners[slot] = expert;
    }
    return taken;
}

// One warp settles what becomes of each miss.
DEVICE void split_misses(const PlanArgs& args, Plan& plan, const Costs& costs, PlanState before,
                         EvictionWindow window) {
    // Every miss earns a share of a fill, so the cache follows the workload even where the CPU is always faster.
    u32 unpinned_misses = plan.misses - plan.pinned_misses;
    float pinned_credit = fminf(before.pinned_credit + plan.pinned_misses * costs.fill_share, 2.0f);
    float unpinned_credit = fminf(before.unpinned_credit + unpinned_misses * costs.fill_share, 2.0f);
    // An unpinned expert is computed by the CPU, which first stages a copy where the device can reach it.
    bool stages = unpinned_misses && unpinned_credit >= 1;
    u32 fetches = args.hybrid ? best_split(args, plan, costs, stages) : plan.pinned_misses;
    if (plan.pinned_misses && pinned_credit >= 1)
        fetches = max(fetches, 1u);
    u32 taken = evict(args, plan, fetches, stages);
    if (LANE)
        return;
    // The staged expert is the CPU's first task.
    if (taken > fetches) {
        u32 staged = plan.missing[plan.pinned_misses];
        plan.missing[plan.pinned_misses] = plan.missing[fetches];
        plan.missing[fetches] = staged;
    }
    if (taken)
        args.window->hand = (window.hand + SLOTS_PER_THREAD * blockDim.x) % (window.end - window.first);
    plan.fetches = min(taken, fetches);
    plan.staged = taken > fetches;
    args.state->pinned_credit = fmaxf(pinned_credit - plan.fetches, 0.0f);
    args.state->unpinned_credit = unpinned_credit - plan.staged;
    for (u32 i = plan.fetches, row = 0; i < plan.misses; row += plan.counts[plan.missing[i++]])
        plan.first_cpu_row[i] = row;
}

DEVICE void post_to_cpu(const PlanArgs& args, const Plan& plan) {
    const Mailbox& mailbox = args.mailbox;
    copy_bytes((u8*)mailbox.inputs, (const u8*)args.input, 2ull * args.route.tokens * args.width, threadIdx.x,
               blockDim.x);
    for (u32 i = plan.fetches + WARP; i < plan.misses; i += blockDim.x / 32) {
        u32 expert = plan.missing[i];
        u32 count = plan.counts[expert];
        if (LANE == 0) {
            mailbox.tasks[2 * (i - plan.fetches)] = expert;
            mailbox.tasks[2 * (i - plan.fetches) + 1] = count;
        }
        for (u32 j = LANE; j < count; j += 32) {
            u32 pair = args.route.pairs[expert * args.route.tokens + j];
            u32 row = plan.first_cpu_row[i] + j;
            mailbox.input_rows[row] = pair / args.route.top_k;
            args.route.routes[pair].cpu_row = row;
        }
    }
    if (threadIdx.x == 0)
        *(uint4*)mailbox.job = make_uint4(args.layer, plan.misses - plan.fetches, plan.staged, 0);
    __syncthreads();
    if (threadIdx.x)
        return;
    __threadfence_system();
    *(volatile u32*)mailbox.flag = FLAG_POSTED;
    if (args.flush_flag)
        __threadfence_system();
}

DEVICE void add_job(Moments& sums, u64 x, u64 y, u64 t) {
    atomicAdd(&sums.jobs, 1ull);
    atomicAdd(&sums.x, x);
    atomicAdd(&sums.y, y);
    atomicAdd(&sums.xx, x * x);
    atomicAdd(&sums.xy, x * y);
    atomicAdd(&sums.yy, y * y);
    atomicAdd(&sums.t, t);
    atomicAdd(&sums.xt, x * t);
    atomicAdd(&sums.yt, y * t);
}

// Adds the time that the previous layer's experts took, if it fetched any, and starts timing this one's.
DEVICE void update_stats(const PlanArgs& args, const Plan& plan, PlanState before) {
    PlanState& state = *args.state;
    if (before.fetched_kib && before.fetches_ended > before.fetches_began)
        add_job(state.totals.timed, before.fetched_kib, before.hit_kib, before.fetches_ended - before.fetches_began);
    u64 bytes = plan.fetches * (u64)args.expert_bytes;
    u32 expert_kib = (u32)(args.expert_bytes / 1024) + 1;
    state.fetched_kib = plan.fetches * expert_kib;
    state.hit_kib = plan.hits * expert_kib;
    state.fetches_began = nanoseconds();
    state.fill = plan.staged ? args.cache.addresses[plan.victims[plan.fetches]] : 0;
    atomicAdd(&state.totals.hits, (u64)plan.hits);
    atomicAdd(&state.totals.fetches, (u64)plan.fetches + plan.staged);
    atomicAdd(&state.totals.fetched_bytes, bytes + plan.staged * (u64)args.expert_bytes);
}

// A thread for each expert, at least.
KERNEL(expert_cache_plan, 1024, 1, PlanArgs) {
    __shared__ Plan plan;
    __shared__ u64 sources[EXPERTS];
    // Only earlier plans change these tables, and they are over.
    u32 expert = threadIdx.x;
    u32 slot = NONE;
    u32 lfu_score = 0;
    EvictionWindow window = *args.window;
    u64 address = 0;
    if (expert < args.route.experts) {
        plan.counts[expert] = 0;
        sources[expert] = args.cache.sources[args.first_expert + expert];
        slot = args.cache.slot_of[args.first_expert + expert];
        lfu_score = args.cache.lfu_score[args.first_expert + expert];
        if (slot != NONE)
            address = args.cache.addresses[slot];
    }
    if (threadIdx.x == 0)
        plan.hits = plan.misses = plan.pinned_misses = plan.fetches = plan.staged = 0;
    PlanState before = *args.state;
    Costs costs = *args.costs;
    find_eviction_candidates(args, plan, window, costs.now);
    __syncthreads();
    pdl_begin();

    for (u32 token = WARP; token < args.route.tokens; token += blockDim.x / 32)
        route_token(args.route, token, plan.counts);
    __syncthreads();
    u32 count = expert < args.route.experts ? plan.counts[expert] : 0;
    if (count)
        args.cache.lfu_score[args.first_expert + expert] = lfu_score = score_after_use(lfu_score, costs.now, count);
    u32 hit_index = NONE;
    if (count && slot != NONE) {
        hit_index = atomicAdd(&plan.hits, 1u);
    } else if (count) {
        // Fetching pays best for experts with more tokens, then for those with higher scores. Unpinned ones come last,
        // by their scores.
        u32 priority = decayed_score(lfu_score, costs.now) * 8192 / (2 * SCORE_RANGE) << 10;
        if (sources[expert])
            priority |= 1u << 31 | count << 23;
        plan.found[atomicAdd(&plan.misses, 1u)] = priority | expert;
        if (sources[expert])
            atomicAdd(&plan.pinned_misses, 1u);
    }
    if (plan.candidate_ranks[threadIdx.x] != NONE) {
        u32 local = plan.candidate_owners[threadIdx.x] - args.first_expert;
        if (local < args.route.experts && plan.counts[local])
            plan.candidate_ranks[threadIdx.x] = NONE;
    }
    __syncthreads();

    if (plan.misses) {
        if (threadIdx.x < plan.misses) {
            u32 mine = plan.found[threadIdx.x];
            u32 rank = 0;
            for (u32 i = 0; i < plan.misses; i++)
                rank += plan.found[i] > mine;
            plan.missing[rank] = mine % 1024;
        }
        __syncthreads();
        if (WARP == 0)
            split_misses(args, plan, costs, before, window);
        __syncthreads();
    }
    if (threadIdx.x < plan.fetches) {
        u32 fetched = plan.missing[threadIdx.x];
        args.list[threadIdx.x] = work_for(args, fetched, plan.counts[fetched],
                                          args.cache.addresses[plan.victims[threadIdx.x]], sources[fetched]);
    } else if (threadIdx.x >= plan.fetches + plan.hits && threadIdx.x < args.list_length) {
        args.list[threadIdx.x].count = 0;
    }
    if (hit_index != NONE)
        args.list[plan.fetches + hit_index] = work_for(args, expert, count, address, 0);
    if (threadIdx.x == blockDim.x - 1)
        update_stats(args, plan, before);
    if (plan.fetches < plan.misses)
        post_to_cpu(args, plan);
}
