// MoE routing, expert cache lookup and eviction for one layer of a decode step, in one block. It splits the misses
// between H2D fetches and the CPU. It leaves a list of work for the grouped GEMMs, with the fetches first so that PCIe
// starts at once and the unused entries last, and posts the CPU's share in the mailbox.
#include "moe/eviction.cuh"
#include "moe/router.cuh"

// The weight of a layer in the moving averages that steer prefetching.
constexpr float PREFETCH_SMOOTHING = 1.0f / 32;

struct Plan {
    u32 counts[EXPERTS];
    // Missing experts as found, under their priorities, and then in that order.
    u32 found[EXPERTS], missing[EXPERTS];
    u32 victims[EXPERTS], first_cpu_row[EXPERTS];
    Candidates candidates;
    u32 hits, misses, pinned_misses, fetches, staged;
    // The list's entries beyond the first of each expert.
    u32 listed;
    // The lookahead's guesses, those that were wrong, and the hits that it fetched.
    u32 guesses, wrong_guesses, prefetched;
    // The time that the CPU's share should take.
    float cpu_time;
};

// Lists an expert's work at `index`, and that of any tokens beyond one item's after all other entries.
DEVICE void list_work(const PlanArgs& args, Plan& plan, u32 index, u32 expert, u64 slot, u64 source) {
    u32 count = plan.counts[expert];
    for (u32 done = 0; done < count; done += args.item_tokens) {
        args.list[done ? atomicAdd(&plan.listed, 1u) + plan.fetches + plan.hits : index] = {
            (u8*)slot,
            (u8*)source,
            args.scales + (u64)expert * args.scales_per_expert,
            args.route.pairs,
            expert * args.route.tokens + done,
            min(count - done, args.item_tokens)};
    }
}

DEVICE float cpu_time(const PlanArgs& args, const Costs& costs, u32 tokens) {
    return args.expert_bytes * (costs.cpu_byte + costs.cpu_extra_byte * (tokens - 1));
}

// That of the device's share of a layer, which fetches this many experts.
DEVICE float fetch_time(const PlanArgs& args, const Plan& plan, const Costs& costs, u32 fetches) {
    return fetches ? costs.fetch_start + args.expert_bytes * (fetches * costs.fetch_byte + plan.hits * costs.hit_byte)
                   : 0;
}

// When PCIe should be free of this layer's prefetch. That began no later than the layer before had its results, so an
// estimate that runs ahead of the clock does not pile up.
DEVICE u64 prefetch_ends(PrefetchState state, u64 now) {
    return state.copy_time > 0 ? max(now, min(state.copy_began, state.combined) + (u64)state.copy_time) : now;
}

// How many of the misses to fetch so that PCIe and the CPU finish soonest. A prefetch still needs PCIe for `backlog`.
DEVICE u32 best_split(const PlanArgs& args, const Plan& plan, const Costs& costs, bool stages, float backlog) {
    // Staging an expert takes the CPU about as long as computing it.
    float cpu = costs.cpu_start + stages * args.expert_bytes * costs.cpu_byte;
    float best_time = 1e30f;
    u32 best = 0;
    for (u32 fetches = plan.misses + 1; fetches--;) {
        if (fetches < plan.misses)
            cpu += cpu_time(args, costs, plan.counts[plan.missing[fetches]]);
        float device = backlog + fetch_time(args, plan, costs, fetches + stages);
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
DEVICE u32 take_slots(const PlanArgs& args, Plan& plan, u32 fetches, bool stages) {
    u32 taken = 0;
    for (; taken < fetches + stages; taken++) {
        u32 slot = evict(args, plan.candidates, plan.missing[taken < fetches ? taken : plan.pinned_misses]);
        if (slot == NONE)
            break;
        if (LANE == 0)
            plan.victims[taken] = slot;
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
    // All lanes must agree on the time.
    u64 now = nanoseconds();
    float backlog = shuffle((float)(prefetch_ends(before.prefetch, now) - now), 0);
    u32 fetches = args.hybrid ? best_split(args, plan, costs, stages, backlog) : plan.pinned_misses;
    if (plan.pinned_misses && pinned_credit >= 1)
        fetches = max(fetches, 1u);
    u32 taken = take_slots(args, plan, fetches, stages);
    if (LANE)
        return;
    // The staged expert is the CPU's first task.
    if (taken > fetches) {
        u32 staged = plan.missing[plan.pinned_misses];
        plan.missing[plan.pinned_misses] = plan.missing[fetches];
        plan.missing[fetches] = staged;
    }
    if (taken)
        advance_hand(args, window);
    plan.fetches = min(taken, fetches);
    plan.staged = taken > fetches;
    args.state->pinned_credit = fmaxf(pinned_credit - plan.fetches, 0.0f);
    args.state->unpinned_credit = unpinned_credit - plan.staged;
    float time = costs.cpu_start;
    for (u32 i = plan.fetches, row = 0; i < plan.misses; row += plan.counts[plan.missing[i++]]) {
        plan.first_cpu_row[i] = row;
        time += cpu_time(args, costs, plan.counts[plan.missing[i]]);
    }
    plan.cpu_time = time;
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
    // Not the first warp, which goes on to list the fetches.
    if (threadIdx.x != 32)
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

// Takes in how the lookahead did, and leaves what it needs to know of this layer.
DEVICE void update_prefetch(const PlanArgs& args, const Plan& plan, const Costs& costs, PrefetchState before, u64 now) {
    PrefetchState& state = args.state->prefetch;
    u64 pcie_free = prefetch_ends(before, now) + (u64)fetch_time(args, plan, costs, plan.fetches + plan.staged);
    state.pcie_free = pcie_free;
    state.copy_time = 0;
    state.layer_ends = max(pcie_free, plan.fetches < plan.misses ? now + (u64)plan.cpu_time : 0);
    if (!plan.guesses)
        return;
    float wrong_share = (float)plan.wrong_guesses / plan.guesses;
    state.wrong_share = before.wrong_share + PREFETCH_SMOOTHING * (wrong_share - before.wrong_share);
    // One long wait, as for another process's turn on the card, says little.
    float between = fminf(now - before.combined, 2 * before.between_layers + 20000);
    state.between_layers = before.between_layers + PREFETCH_SMOOTHING * (between - before.between_layers);
}

// Adds the time that the previous layer's experts took, if it fetched any, and starts timing this one's.
DEVICE void update_stats(const PlanArgs& args, const Plan& plan, const Costs& costs, PlanState before) {
    PlanState& state = *args.state;
    if (before.fetched_kib && before.fetches_ended > before.fetches_began)
        add_job(state.totals.timed, before.fetched_kib, before.hit_kib, before.fetches_ended - before.fetches_began);
    u64 bytes = plan.fetches * (u64)args.expert_bytes;
    u32 expert_kib = (u32)(args.expert_bytes / 1024) + 1;
    state.fetched_kib = plan.fetches * expert_kib;
    state.hit_kib = plan.hits * expert_kib;
    u64 now = nanoseconds();
    state.fetches_began = prefetch_ends(before.prefetch, now);
    update_prefetch(args, plan, costs, before.prefetch, now);
    state.fill = plan.staged ? args.cache.addresses[plan.victims[plan.fetches]] : 0;
    atomicAdd(&state.totals.hits, (u64)plan.hits - plan.prefetched);
    atomicAdd(&state.totals.fetches, (u64)plan.fetches + plan.staged + plan.prefetched);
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
    u32 guess = 0;
    EvictionWindow window = *args.window;
    u64 address = 0;
    if (expert < args.route.experts) {
        plan.counts[expert] = 0;
        sources[expert] = args.cache.sources[args.first_expert + expert];
        slot = args.cache.slot_of[args.first_expert + expert];
        lfu_score = args.cache.lfu_score[args.first_expert + expert];
        guess = args.guesses[expert];
        if (slot != NONE)
            address = args.cache.addresses[slot];
    }
    if (threadIdx.x == 0) {
        plan.hits = plan.misses = plan.pinned_misses = plan.fetches = plan.staged = plan.listed = 0;
        plan.guesses = plan.wrong_guesses = plan.prefetched = 0;
    }
    PlanState before = *args.state;
    Costs costs = *args.costs;
    find_candidates(args, plan.candidates, window, costs.now);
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
        u32 priority = coarse_score(lfu_score, costs.now) << 10;
        if (sources[expert])
            priority |= 1u << 31 | count << 23;
        plan.found[atomicAdd(&plan.misses, 1u)] = priority | expert;
        if (sources[expert])
            atomicAdd(&plan.pinned_misses, 1u);
    }
    if (guess) {
        args.guesses[expert] = 0;
        atomicAdd(&plan.guesses, 1u);
        atomicAdd(&plan.wrong_guesses, (u32)!count);
        atomicAdd(&plan.prefetched, (u32)(count && guess == PREFETCHED));
    }
    spare_needed(args, plan.candidates, plan.counts);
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
    if (plan.fetches < plan.misses)
        post_to_cpu(args, plan);
    if (threadIdx.x < plan.fetches) {
        u32 fetched = plan.missing[threadIdx.x];
        list_work(args, plan, threadIdx.x, fetched, args.cache.addresses[plan.victims[threadIdx.x]], sources[fetched]);
    }
    if (hit_index != NONE)
        list_work(args, plan, plan.fetches + hit_index, expert, address, 0);
    if (threadIdx.x == blockDim.x - 1)
        update_stats(args, plan, costs, before);
    if (args.route.tokens > args.item_tokens)
        __syncthreads();
    for (u32 i = plan.fetches + plan.hits + plan.listed + threadIdx.x; i < args.list_length; i += blockDim.x)
        args.list[i].count = 0;
}
