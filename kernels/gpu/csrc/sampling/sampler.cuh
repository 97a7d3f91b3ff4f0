// Gumbel-max sampling, with the same noise as `spillway_ir::gumbel`, over a row of logits that is cut into parts.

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

// A logit's probability after temperature, relative to that of `largest`.
DEVICE float tempered_weight(const SampleRequest& request, float logit, float largest) {
    return logit == NEGATIVE_INFINITY ? 0.0f : __expf((logit - largest) / request.temperature);
}

DEVICE bool is_allowed(const u32* mask, u32 id) {
    return !mask || mask[id / 32] >> id % 32 & 1;
}

// Has a warp call `visit(logit, id)` for the ids of one part that are below `end`. Loads are issued eight at a time.
template <class Visit>
DEVICE void for_each_in_part(const SampleArgs& args, const float* logits, u32 part, u32 end, Visit visit) {
    end = min(end, (part + 1) * args.part_length);
    for (u32 first = part * args.part_length + LANE; first < end; first += 8 * 32) {
        float held[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            held[i] = logits[min(first + 32 * i, end - 1)];
        UNROLL
        for (int i = 0; i < 8; i++) {
            if (first + 32 * i < end)
                visit(held[i], first + 32 * i);
        }
    }
}
