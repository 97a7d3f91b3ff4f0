// The expert cache's eviction policy: LFU with exponential decay, which counts an expert's uses whether it is cached or
// not. A score is stored as the time at which that count decays to 1, so only a use writes it. A fill evicts the lowest
// score in a window of slots, which moves on like a clock's hand.

// Slots that each thread looks at, and the half-lives that a score can lie ahead or behind.
constexpr u32 SLOTS_PER_THREAD = 4;
constexpr u32 SCORE_RANGE = 16 * HALF_LIFE;

// Each thread's lowest-scoring slot and its owner, and the score and thread that it is ranked by.
struct Candidates {
    u32 slots[1024], owners[1024], ranks[1024];
};

// A score relative to now, from 0 for an expert long unused. The clock wraps, so a score too far ahead is one from long
// ago.
DEVICE u32 decayed_score(u32 lfu_score, u32 now) {
    return lfu_score - now + SCORE_RANGE < 2 * SCORE_RANGE ? lfu_score - now + SCORE_RANGE : 0;
}

// The same in 13 bits.
DEVICE u32 coarse_score(u32 lfu_score, u32 now) {
    return decayed_score(lfu_score, now) * 8192 / (2 * SCORE_RANGE);
}

DEVICE u32 score_after_use(u32 lfu_score, u32 now, u32 uses) {
    float frequency = exp2f(((float)decayed_score(lfu_score, now) - SCORE_RANGE) / HALF_LIFE) + uses;
    return now + min((u32)(log2f(frequency) * HALF_LIFE + 0.5f), SCORE_RANGE - 1);
}

// Threads look at different slots, so there are always enough to choose from if the cache has them.
DEVICE void find_candidates(const PlanArgs& args, Candidates& candidates, EvictionWindow window, u32 now) {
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
            if (args.cache.is_exclusive && !args.cache.sources[owners[i]])
                rank |= 1u << 30;
            if (rank < best) {
                best = rank;
                candidates.slots[threadIdx.x] = slots[i];
                candidates.owners[threadIdx.x] = owners[i];
            }
        }
    }
    candidates.ranks[threadIdx.x] = best;
}

// Withdraws a thread's candidate if it holds an expert that the layer `needs`.
DEVICE void spare_needed(const PlanArgs& args, Candidates& candidates, const u32* needs) {
    if (candidates.ranks[threadIdx.x] == NONE)
        return;
    u32 local = candidates.owners[threadIdx.x] - args.first_expert;
    if (local < args.route.experts && needs[local])
        candidates.ranks[threadIdx.x] = NONE;
}

// One warp gives the lowest-scoring candidate to one of the layer's experts. Returns that slot, or NONE.
DEVICE u32 evict(const PlanArgs& args, Candidates& candidates, u32 expert) {
    u32 lowest = NONE;
    _Pragma("unroll 8")
    for (u32 i = LANE; i < blockDim.x; i += 32)
        lowest = min(lowest, candidates.ranks[i]);
    lowest = ~warp_max(~lowest);
    if (lowest == NONE)
        return NONE;
    u32 thread = lowest % 1024;
    u32 slot = candidates.slots[thread];
    if (thread % 32 == (u32)LANE) {
        candidates.ranks[thread] = NONE;
        args.cache.slot_of[candidates.owners[thread]] = NONE;
        args.cache.slot_of[args.first_expert + expert] = slot;
        args.cache.owners[slot] = args.first_expert + expert;
    }
    return slot;
}

DEVICE void advance_hand(const PlanArgs& args, EvictionWindow window) {
    args.window->hand = (window.hand + SLOTS_PER_THREAD * blockDim.x) % (window.end - window.first);
}
