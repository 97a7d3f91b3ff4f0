// Gumbel-max sampling, with the same noise as `spillway_ir::gumbel`.

DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

DEVICE float gumbel(const SampleRequest& request, u32 id) {
    u64 bits = mix(mix(request.seed) + (((u64)request.position << 32 | id) + 1) * 0x9e3779b97f4a7c15ull);
    float u = fminf(((float)(u32)(bits >> 32) + 0.5f) / 4294967296.0f, 0.99999994f);
    return -logf(-log1pf(-u));
}

// A value and its id as one integer: the largest is the best value with the lowest id.
DEVICE u64 ranked(float value, u32 id) {
    return (u64)ordered(value) << 32 | ~id;
}

DEVICE u64 gumbel_score(const SampleRequest& request, float logit, u32 id) {
    // Below 1, the noise is scaled down instead of the logit up, which could overflow.
    if (request.temperature >= 1)
        return ranked(logit / request.temperature + gumbel(request, id), id);
    return ranked(request.temperature > 0 ? logit + request.temperature * gumbel(request, id) : logit, id);
}

// The block's summary of logits `first` to `end`: their largest, their mass, and the best unfiltered sample.
DEVICE Summary summarize(const SampleArgs& args, const SampleRequest& request, const float* logits, u32 first,
                         u32 end) {
    float largest = NEGATIVE_INFINITY;
    float mass = 0;
    u64 best = 0;
    _Pragma("unroll 4")
    for (u32 id = first + threadIdx.x; id < end; id += blockDim.x) {
        float logit = logits[id];
        largest = fmaxf(largest, logit);
        if (id < args.vocabulary && request.forced == NONE)
            best = max(best, gumbel_score(request, logit, id));
    }
    largest = block_max(largest);
    // An infinite logit times 0 is NaN, which then reaches the log-probability.
    for (u32 id = first + threadIdx.x; id < end; id += blockDim.x)
        mass += __expf(logits[id] - largest) + 0.0f * logits[id];
    return {block_max(best), largest, block_sum(mass)};
}
