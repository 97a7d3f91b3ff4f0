// The sampler: logits processors, top-k, top-p, min-p and logprobs, a block for each request. Filters find their
// threshold by bisection, over a shortlist of the largest logits when that is known to hold every one they could keep.
#include "sampling/sampler.cuh"

constexpr u32 THREADS = 1024;
constexpr u32 SHORTLIST = 4096;

// The logits still in play: a shortlist with its ids, or the whole row.
struct Candidates {
    const float* logits;
    const u32* ids;
    u32 count;
};

#define FOR_EACH(i, candidates) for (u32 i = threadIdx.x; i < (candidates).count; i += THREADS)
DEVICE u32 id_of(const Candidates& candidates, u32 i) {
    return candidates.ids ? candidates.ids[i] : i;
}

// Probability in fixed point, so that sums do not depend on the shortlist's order.
DEVICE u64 mass_of(const SampleRequest& request, float logit, float largest) {
    return (u64)(__expf(fminf((logit - largest) / request.temperature, 0.0f)) * 68719476736.0f);
}

template <class Weight>
DEVICE u64 weight_from(const Candidates& candidates, u32 key, Weight weight) {
    u64 sum = 0;
    FOR_EACH(i, candidates)
        sum += ordered(candidates.logits[i]) >= key ? weight(candidates.logits[i]) : 0;
    return block_sum(sum);
}

// The largest key for which `enough(key)` holds.
template <class Test>
DEVICE u32 bisect(Test enough) {
    u32 key = 0;
    for (u32 bit = 1u << 31; bit; bit /= 2) {
        if (enough(key | bit))
            key |= bit;
    }
    return key;
}

// The key of the least logit that can be sampled. One that a mask forbids is below it.
DEVICE u32 min_allowed_key() {
    return ordered(NEGATIVE_INFINITY) + 1;
}

DEVICE float largest_of_mine(const Candidates& row) {
    float mine = NEGATIVE_INFINITY;
    _Pragma("unroll 16")
    FOR_EACH(i, row)
        mine = fmaxf(mine, row.logits[i]);
    return mine;
}

// At least `wanted` of the largest allowed logits, or the whole row if they do not fit. `mine` is this thread's
// largest.
DEVICE Candidates shortlist(const Candidates& row, float mine, u32 wanted) {
    __shared__ float logits[SHORTLIST];
    __shared__ u32 ids[SHORTLIST], count;
    if (wanted > THREADS || row.count <= THREADS)
        return row;
    if (threadIdx.x == 0)
        count = 0;
    u32 bound = max(min_allowed_key(),
                    bisect([&](u32 key) { return (u32)__syncthreads_count(ordered(mine) >= key) >= wanted; }));
    if (ordered(mine) >= bound) {
        _Pragma("unroll 8")
        FOR_EACH(i, row) {
            if (ordered(row.logits[i]) < bound)
                continue;
            u32 place = atomicAdd(&count, 1u);
            if (place < SHORTLIST) {
                logits[place] = row.logits[i];
                ids[place] = i;
            }
        }
    }
    __syncthreads();
    return count <= SHORTLIST ? Candidates{logits, ids, count} : row;
}

DEVICE u64 sample_filtered(const SampleRequest& request, const Candidates& row) {
    u32 top_k = request.top_k < row.count ? request.top_k : 0;
    u32 min_key = min_allowed_key();
    Candidates candidates = row;
    if (request.temperature > 0) {
        float mine = largest_of_mine(row);
        float largest = block_max(mine);
        auto mass = [&](float logit) { return mass_of(request, logit, largest); };
        if (top_k || request.top_p < 1)
            candidates = shortlist(row, mine, top_k ? top_k : THREADS / 2);
        if (top_k)
            min_key =
                max(min_key,
                    bisect([&](u32 key) { return weight_from(candidates, key, [](float) { return 1ull; }) >= top_k; }));
        if (request.top_p < 1) {
            u64 goal = max((u64)((double)weight_from(top_k ? candidates : row, min_key, mass) * request.top_p), 1ull);
            if (weight_from(candidates, min_key, mass) < goal)
                candidates = row;
            min_key = max(min_key, bisect([&](u32 key) { return weight_from(candidates, key, mass) >= goal; }));
        }
        if (request.min_p > 0)
            min_key = max(min_key, ordered(largest + request.temperature * logf(request.min_p)));
    }
    u64 best = 0;
    FOR_EACH(i, candidates) {
        if (ordered(candidates.logits[i]) >= min_key)
            best = max(best, gumbel_score(request, candidates.logits[i], id_of(candidates, i)));
    }
    return block_max(best);
}

DEVICE void write_top_logprobs(const SampleRequest& request, const Candidates& row, float normalizer, u32* out) {
    Candidates candidates = shortlist(row, largest_of_mine(row), request.top_logprobs);
    u64 previous = ~0ull;
    for (u32 rank = 0; rank < request.top_logprobs; rank++) {
        u64 best = 0;
        FOR_EACH(i, candidates) {
            u64 entry = ranked(candidates.logits[i], id_of(candidates, i));
            if (entry < previous)
                best = max(best, entry);
        }
        previous = block_max(best);
        if (threadIdx.x == 0) {
            out[2 * rank] = ~(u32)previous;
            out[2 * rank + 1] = __float_as_uint(unordered(previous >> 32) - normalizer);
        }
    }
}

// Changes the row in place. A logit that can still be sampled is either intact or kept in its adjustment.
DEVICE void apply_logits_processors(const SampleRequest& request, float* logits, u32 count) {
    __syncthreads();
    for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS) {
        LogitAdjustment adjustment = request.adjustments[i];
        float logit = request.adjustments[i].penalty = logits[adjustment.id];
        logits[adjustment.id] =
            fminf(fmaxf((logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.bias,
                        -MAX_ADJUSTED_LOGIT),
                  MAX_ADJUSTED_LOGIT);
    }
    __syncthreads();
    if (request.allowed) {
        _Pragma("unroll 8")
        for (u32 id = threadIdx.x; id < count; id += THREADS) {
            if (!(request.allowed[id / 32] >> id % 32 & 1))
                logits[id] = NEGATIVE_INFINITY;
        }
    }
    __syncthreads();
}

DEVICE Summary join_parts(const SampleArgs& args) {
    Summary part = {0, NEGATIVE_INFINITY, 0};
    if (threadIdx.x < args.parts)
        part = args.summaries[blockIdx.x * args.parts + threadIdx.x];
    float largest = block_max(part.largest);
    return {block_max(part.best), largest, block_sum(part.mass * __expf(part.largest - largest))};
}

KERNEL(sampler, THREADS, 1, SampleArgs) {
    SampleRequest request = args.sample_requests[blockIdx.x];
    pdl_begin();
    float* logits = args.logits + (u64)blockIdx.x * args.width;
    Candidates row = {logits, nullptr, args.vocabulary};
    Summary summary = args.parts ? join_parts(args) : summarize(args, request, logits, 0, args.width);
    float normalizer = summary.largest + logf(summary.mass);
    u32* answer = args.answers + blockIdx.x * ANSWER_WORDS;
    if (request.top_logprobs)
        write_top_logprobs(request, row, normalizer, answer + 2);

    bool processed = request.forced == NONE && (request.allowed || request.adjustment_count);
    bool filters = (request.top_k && request.top_k < row.count) || request.top_p < 1 || request.min_p > 0;
    if (processed)
        apply_logits_processors(request, logits, row.count);
    if (processed || (request.forced == NONE && request.temperature > 0 && filters))
        summary.best = sample_filtered(request, row);
    u32 token = request.forced != NONE ? request.forced : min(~(u32)summary.best, args.vocabulary - 1);
    if (processed) {
        for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS) {
            if (request.adjustments[i].id == token)
                logits[token] = request.adjustments[i].penalty;
        }
        __syncthreads();
    }
    if (threadIdx.x)
        return;
    answer[0] = token;
    answer[1] = __float_as_uint(logits[token] - normalizer);
    if (request.token_slot != NONE)
        args.token_slots[request.token_slot] = token;
}
