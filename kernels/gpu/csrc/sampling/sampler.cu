// Answers one pick per block. Filters find their threshold by bisection, over a shortlist of the largest logits when
// that is known to hold every one they could keep.
#include "sample.cuh"

constexpr u32 THREADS = 1024, SHORTLIST = 4096;

// The logits still in play: a shortlist with its ids, or the whole row.
struct Field {
    const float* logits;
    const u32* ids;
    u32 count;
};

#define FOR_EACH(i, field) for (u32 i = threadIdx.x; i < (field).count; i += THREADS)
DEVICE u32 id_of(const Field& field, u32 i) { return field.ids ? field.ids[i] : i; }

// Probability in fixed point, so that sums do not depend on the shortlist's order.
DEVICE u64 mass_of(const Pick& pick, float logit, float largest) {
    return (u64)(__expf(fminf((logit - largest) / pick.temperature, 0.0f)) * 68719476736.0f);
}

template <class Weight> DEVICE u64 weight_from(const Field& field, u32 key, Weight weight) {
    u64 sum = 0;
    FOR_EACH(i, field) sum += ordered(field.logits[i]) >= key ? weight(field.logits[i]) : 0;
    return block_sum(sum);
}

// The largest key for which `enough(key)` holds.
template <class Test> DEVICE u32 bisect(Test enough) {
    u32 key = 0;
    for (u32 bit = 1u << 31; bit; bit /= 2)
        if (enough(key | bit)) key |= bit;
    return key;
}

// The key of the least logit that can be drawn. One that a mask forbids is below it.
DEVICE u32 least_drawable() { return ordered(NEGATIVE_INFINITY) + 1; }

DEVICE float largest_of_mine(const Field& row) {
    float mine = NEGATIVE_INFINITY;
    _Pragma("unroll 16") FOR_EACH(i, row) mine = fmaxf(mine, row.logits[i]);
    return mine;
}

// At least `wanted` of the largest drawable logits, or the whole row if they do not fit. `mine` is this thread's largest.
DEVICE Field shortlist(const Field& row, float mine, u32 wanted) {
    __shared__ float logits[SHORTLIST];
    __shared__ u32 ids[SHORTLIST], count;
    if (wanted > THREADS || row.count <= THREADS) return row;
    if (threadIdx.x == 0) count = 0;
    u32 bound = max(least_drawable(), bisect([&](u32 key) { return (u32)__syncthreads_count(ordered(mine) >= key) >= wanted; }));
    if (ordered(mine) >= bound) {
        _Pragma("unroll 8") FOR_EACH(i, row) {
            if (ordered(row.logits[i]) < bound) continue;
            u32 place = atomicAdd(&count, 1u);
            if (place < SHORTLIST) logits[place] = row.logits[i], ids[place] = i;
        }
    }
    __syncthreads();
    return count <= SHORTLIST ? Field{logits, ids, count} : row;
}

DEVICE u64 draw_filtered(const Pick& pick, const Field& row) {
    u32 top_k = pick.top_k < row.count ? pick.top_k : 0, least = least_drawable();
    Field field = row;
    if (pick.temperature > 0) {
        float mine = largest_of_mine(row), largest = block_max(mine);
        auto mass = [&](float logit) { return mass_of(pick, logit, largest); };
        if (top_k || pick.top_p < 1) field = shortlist(row, mine, top_k ? top_k : THREADS / 2);
        if (top_k) least = max(least, bisect([&](u32 key) { return weight_from(field, key, [](float) { return 1ull; }) >= top_k; }));
        if (pick.top_p < 1) {
            u64 goal = max((u64)((double)weight_from(top_k ? field : row, least, mass) * pick.top_p), 1ull);
            if (weight_from(field, least, mass) < goal) field = row;
            least = max(least, bisect([&](u32 key) { return weight_from(field, key, mass) >= goal; }));
        }
        if (pick.min_p > 0) least = max(least, ordered(largest + pick.temperature * logf(pick.min_p)));
    }
    u64 best = 0;
    FOR_EACH(i, field)
        if (ordered(field.logits[i]) >= least) best = max(best, draw_score(pick, field.logits[i], id_of(field, i)));
    return block_max(best);
}

DEVICE void list_likeliest(const Pick& pick, const Field& row, float normalizer, u32* out) {
    Field field = shortlist(row, largest_of_mine(row), pick.top_logprobs);
    u64 previous = ~0ull;
    for (u32 rank = 0; rank < pick.top_logprobs; rank++) {
        u64 best = 0;
        FOR_EACH(i, field) {
            u64 entry = ranked(field.logits[i], id_of(field, i));
            if (entry < previous) best = max(best, entry);
        }
        previous = block_max(best);
        if (threadIdx.x == 0) out[2 * rank] = ~(u32)previous, out[2 * rank + 1] = __float_as_uint(unordered(previous >> 32) - normalizer);
    }
}

// Changes the row in place. A logit that can still be drawn is either intact or kept in its nudge.
DEVICE void shape(const Pick& pick, float* logits, u32 count) {
    __syncthreads();
    for (u32 i = threadIdx.x; i < pick.nudge_count; i += THREADS) {
        Nudge nudge = pick.nudges[i];
        float logit = pick.nudges[i].penalty = logits[nudge.id];
        logits[nudge.id] = fminf(fmaxf((logit > 0 ? logit / nudge.penalty : logit * nudge.penalty) + nudge.bias, -MAX_NUDGED), MAX_NUDGED);
    }
    __syncthreads();
    if (pick.allowed) {
        _Pragma("unroll 8") for (u32 id = threadIdx.x; id < count; id += THREADS)
            if (!(pick.allowed[id / 32] >> id % 32 & 1)) logits[id] = NEGATIVE_INFINITY;
    }
    __syncthreads();
}

DEVICE Summary join_parts(const SampleArgs& args) {
    Summary part = {0, NEGATIVE_INFINITY, 0};
    if (threadIdx.x < args.parts) part = args.summaries[blockIdx.x * args.parts + threadIdx.x];
    float largest = block_max(part.largest);
    return {block_max(part.best), largest, block_sum(part.mass * __expf(part.largest - largest))};
}

KERNEL(THREADS, 1, SampleArgs) {
    Pick pick = args.picks[blockIdx.x];
    begin();
    float* logits = args.logits + (u64)blockIdx.x * args.width;
    Field row = {logits, nullptr, args.vocabulary};
    Summary summary = args.parts ? join_parts(args) : summarize(args, pick, logits, 0, args.width);
    float normalizer = summary.largest + logf(summary.mass);
    u32* answer = args.answers + blockIdx.x * ANSWER_WORDS;
    if (pick.top_logprobs) list_likeliest(pick, row, normalizer, answer + 2);

    bool shaped = pick.forced == NONE && (pick.allowed || pick.nudge_count);
    bool filters = (pick.top_k && pick.top_k < row.count) || pick.top_p < 1 || pick.min_p > 0;
    if (shaped) shape(pick, logits, row.count);
    if (shaped || (pick.forced == NONE && pick.temperature > 0 && filters)) summary.best = draw_filtered(pick, row);
    u32 token = pick.forced != NONE ? pick.forced : min(~(u32)summary.best, args.vocabulary - 1);
    if (shaped) {
        for (u32 i = threadIdx.x; i < pick.nudge_count; i += THREADS)
            if (pick.nudges[i].id == token) logits[token] = pick.nudges[i].penalty;
        __syncthreads();
    }
    if (threadIdx.x) return;
    answer[0] = token, answer[1] = __float_as_uint(logits[token] - normalizer);
    if (pick.lane != NONE) args.lanes[pick.lane] = token;
}
