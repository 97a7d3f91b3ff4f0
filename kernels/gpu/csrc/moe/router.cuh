// Softmax top-k MoE routing. One warp picks a token's experts, and puts each (token, expert) pair in its expert's list.
// EXPERTS is the number of experts, rounded up to a power of two and at least 32.
DEVICE void route_token(const RouteArgs& args, u32 token, u32* counts) {
    // Key 0 marks an expert that is taken or absent, so even NaN scores pick distinct, real experts.
    u32 keys[EXPERTS / 32];
    u32 expert = 0;
    UNROLL
    for (int i = 0; i < EXPERTS / 32; i++)
        keys[i] = 32u * i + LANE < args.experts
                      ? max(ordered(args.scores[(u64)token * args.score_stride + 32 * i + LANE]), 1u)
                      : 0;
    float top = 0;
    float weight = 0;
    for (u32 rank = 0; rank < args.top_k; rank++) {
        u64 best = 0;
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            if (keys[i] > best >> 32)
                best = (u64)keys[i] << 32 | ~(32u * i + LANE);
        }
        best = warp_max(best);
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            if (32u * i + LANE == ~(u32)best)
                keys[i] = 0;
        }
        if (rank == 0)
            top = unordered(best >> 32);
        if ((u32)LANE == rank) {
            expert = ~(u32)best;
            weight = unordered(best >> 32);
        }
    }
    weight = (u32)LANE < args.top_k ? expf(weight - top) : 0.0f;
    float total = weight;
    if (!args.normalize) {
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++)
            total += keys[i] ? expf(unordered(keys[i]) - top) : 0.0f;
    }
    total = warp_sum(total);
    if ((u32)LANE >= args.top_k)
        return;
    u32 pair = token * args.top_k + LANE;
    args.routes[pair] = {weight / total, NONE};
    args.pairs[expert * args.tokens + atomicAdd(counts + expert, 1u)] = pair;
}
