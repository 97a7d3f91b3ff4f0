// The sampler: top-k, top-p, min-p and logprobs, a block for each request. Each thread holds the summary of one part of
// the row, and a part is read again only if its summary shows that it matters.
//
// Nothing is sorted. Top-k finds its threshold by radix select. Top-p is rejection sampling: the best score is the
// sample unless the larger logits already hold enough mass, and then the best score among those is tried. The noise
// stays the same, so this gives the token that filtering first would. Logits are compared as `ordered` keys.
#include "sampling/sampler.cuh"

constexpr u32 THREADS = SAMPLER_PARTS;

// The logits in play, and the key of the largest in this thread's part.
struct Logits {
    const SampleArgs& args;
    const float* values;
    const u32* allowed;
    u32 top;
};

// Neighbouring parts go to different warps.
DEVICE u32 part_of_lane(u32 lane) {
    return lane * THREADS / 32 + WARP;
}

// The key of the least logit that can be sampled.
DEVICE u32 min_allowed_key() {
    return ordered(NEGATIVE_INFINITY) + 1;
}

// Calls `visit(logit, id)` for the logits from `min_key` up, in the parts whose threads say `wanted`.
template <class Visit>
DEVICE void for_each_from(const Logits& logits, u32 min_key, Visit visit, bool wanted = true) {
    for (u32 lanes = warp_sum((u32)(wanted && logits.top >= min_key) << LANE); lanes; lanes &= lanes - 1) {
        u32 part = part_of_lane(__popc(~lanes & (lanes - 1)));
        for_each_in_part(logits.args, logits.values, part, logits.args.vocabulary, [&](float logit, u32 id) {
            if (ordered(logit) >= min_key && is_allowed(logits.allowed, id))
                visit(logit, id);
        });
    }
}

// A key that the `count` largest logits reach: that many parts do.
DEVICE u32 bound_of_largest(const Logits& logits, u32 count) {
    u32 key = 0;
    for (u32 bit = 1u << 31; bit >> 12; bit /= 2) {
        if ((u32)__syncthreads_count(logits.top >= (key | bit)) >= count)
            key |= bit;
    }
    return max(key, min_allowed_key());
}

// The digit that holds the k-th largest of what a histogram counts, or 0. Larger digits' counts are taken off `k`.
DEVICE u32 select_digit(const u32 (&counts)[256], u32& k) {
    u32 own = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        own += counts[8 * LANE + i];
    u32 above = own;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        u32 other = shuffle(above, LANE + distance);
        above += LANE + distance < 32 ? other : 0;
    }
    above -= own;
    u64 found = 0;
    UNROLL
    for (int i = 7; i >= 0; i--) {
        u32 count = counts[8 * LANE + i];
        if (above < k && above + count >= k)
            found = (u64)(8 * LANE + i) << 32 | above;
        above += count;
    }
    found = warp_max(found);
    k -= (u32)found;
    return found >> 32;
}

// The key of the k-th largest logit, or one that all reach if there are fewer.
DEVICE u32 kth_largest(const Logits& logits, u32 k) {
    __shared__ u32 counts[4][256];
    counts[threadIdx.x / 256][threadIdx.x % 256] = 0;
    u32 bound = bound_of_largest(logits, k);
    u32 key = 0;
    for (int pass = 0; pass < 4; pass++) {
        int shift = 24 - 8 * pass;
        for_each_from(logits, max(key, bound), [&](float logit, u32) {
            if (u32 digit = (ordered(logit) - key) >> shift; digit < 256)
                atomicAdd(&counts[pass][digit], 1u);
        });
        __syncthreads();
        key |= select_digit(counts[pass], k) << shift;
    }
    return max(key, bound);
}

// The best score among the logits from `min_key` up. A part's own best bounds what it can offer.
DEVICE u64 best_from(const SampleRequest& request, const Logits& logits, u64 part_best, u32 min_key) {
    u64 best = block_max(part_best && ordered(logits.values[~(u32)part_best]) >= min_key ? part_best : 0);
    for_each_from(
        logits, min_key, [&](float logit, u32 id) { best = max(best, gumbel_score(request, logit, id)); },
        part_best > best);
    return block_max(best);
}

DEVICE u64 sample_filtered(const SampleRequest& request, const Logits& logits, const Summary& part, u32 top_k) {
    float largest = block_max(part.largest_processed);
    auto mass_from = [&](u32 min_key) {
        float mass = 0;
        for_each_from(logits, min_key, [&](float logit, u32) { mass += tempered_weight(request, logit, largest); });
        return block_sum(mass);
    };
    u32 min_key = top_k ? kth_largest(logits, top_k) : min_allowed_key();
    float goal = 0;
    if (request.top_p < 1) {
        float part_mass = part.tempered_mass * tempered_weight(request, part.largest_processed, largest);
        goal = request.top_p * (top_k ? mass_from(min_key) : block_sum(part_mass));
    }
    if (request.min_p > 0)
        min_key = max(min_key, ordered(largest + request.temperature * logf(request.min_p)));
    while (true) {
        u64 best = best_from(request, logits, part.best, min_key);
        if (!best || request.top_p >= 1)
            return best;
        min_key = ordered(logits.values[~(u32)best]) + 1;
        // A NaN's key may wrap round, and its mass passes no test.
        if (!min_key || min_key > ordered(largest) || !(mass_from(min_key) >= goal))
            return best;
    }
}

DEVICE void write_top_logprobs(const Logits& logits, u32 count, float normalizer, u32* out) {
    u32 bound = bound_of_largest(logits, count);
    u64 previous = ~0ull;
    for (u32 rank = 0; rank < count; rank++) {
        u64 best = 0;
        for_each_from(logits, bound, [&](float logit, u32 id) {
            if (ranked(logit, id) < previous)
                best = max(best, ranked(logit, id));
        });
        previous = block_max(best);
        if (threadIdx.x == 0) {
            out[2 * rank] = ~(u32)previous;
            out[2 * rank + 1] = __float_as_uint(unordered(previous >> 32) - normalizer);
        }
    }
}

KERNEL(sampler, THREADS, 1, SampleArgs) {
    SampleRequest request = args.sample_requests[blockIdx.x];
    float* values = args.logits + (u64)blockIdx.x * args.width;
    pdl_begin();
    Summary part = {0, NEGATIVE_INFINITY, 0, NEGATIVE_INFINITY, NEGATIVE_INFINITY, 0};
    if (part_of_lane(LANE) < args.parts)
        part = args.summaries[blockIdx.x * args.parts + part_of_lane(LANE)];
    float largest = block_max(part.largest);
    float normalizer = largest + logf(block_sum(part.mass * __expf(part.largest - largest)));

    u32 token = request.forced;
    if (token == NONE) {
        u32 top_k = request.top_k < args.vocabulary ? request.top_k : 0;
        bool filters = request.temperature > 0 && (top_k || request.top_p < 1 || request.min_p > 0);
        Logits processed = {args, values, request.allowed, ordered(part.largest_processed)};
        u64 best = filters ? sample_filtered(request, processed, part, top_k) : block_max(part.best);
        token = min(~(u32)best, args.vocabulary - 1);
        // Log-probabilities are the model's own.
        __syncthreads();
        for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS)
            values[request.adjustments[i].id] = request.adjustments[i].penalty;
        __syncthreads();
    }
    u32* answer = args.answers + blockIdx.x * ANSWER_WORDS;
    if (request.top_logprobs)
        write_top_logprobs({args, values, nullptr, ordered(part.largest_unpadded)}, request.top_logprobs, normalizer,
                           answer + 2);
    if (threadIdx.x)
        return;
    answer[0] = token;
    answer[1] = __float_as_uint(values[token] - normalizer);
    if (request.token_slot != NONE)
        args.token_slots[request.token_slot] = token;
}
