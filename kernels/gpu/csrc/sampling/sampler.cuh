// Drawing by the Gumbel maximum, with the same noise as `spillway_backend::gumbel`.

DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

DEVICE float gumbel(const Pick& pick, u32 id) {
    u64 bits = mix(mix(pick.seed) + (((u64)pick.position << 32 | id) + 1) * 0x9e3779b97f4a7c15ull);
    float u = fminf(((float)(u32)(bits >> 32) + 0.5f) / 4294967296.0f, 0.99999994f);
    return -logf(-log1pf(-u));
}

// A value and its id as one integer: the largest is the best value with the lowest id.
DEVICE u64 ranked(float value, u32 id) { return (u64)ordered(value) << 32 | ~id; }

DEVICE u64 draw_score(const Pick& pick, float logit, u32 id) {
    // Below 1, the noise is scaled down instead of the logit up, which could overflow.
    if (pick.temperature >= 1) return ranked(logit / pick.temperature + gumbel(pick, id), id);
    return ranked(pick.temperature > 0 ? logit + pick.temperature * gumbel(pick, id) : logit, id);
}

// The block's summary of logits `first` to `end`: their largest, their mass, and the best unfiltered draw.
DEVICE Summary summarize(const SampleArgs& args, const Pick& pick, const float* logits, u32 first, u32 end) {
    float largest = NEGATIVE_INFINITY, mass = 0;
    u64 best = 0;
    _Pragma("unroll 4") for (u32 id = first + threadIdx.x; id < end; id += blockDim.x) {
        float logit = logits[id];
        largest = fmaxf(largest, logit);
        if (id < args.vocabulary && pick.forced == NONE) best = max(best, draw_score(pick, logit, id));
    }
    largest = block_max(largest);
    // An infinite logit times 0 is NaN, which then reaches the log-probability.
    for (u32 id = first + threadIdx.x; id < end; id += blockDim.x) mass += __expf(logits[id] - largest) + 0.0f * logits[id];
    return {block_max(best), largest, block_sum(mass)};
}
