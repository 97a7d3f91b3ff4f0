// Top-k MoE routing by softmax or sigmoid scores, by one warp for a token. EXPERTS is the number of experts, rounded up
// to a power of two and at least 32.

// A lane's share of a token's scores. Key 0 marks an expert that is taken or absent, so even NaN scores pick distinct,
// real experts.
struct RouterKeys {
    u32 at[EXPERTS / 32];
};

struct Choice {
    u32 expert;
    float score;
};

// Group-limited routing: takes out the experts of all groups but those whose two best keys add up to the most. Lane g
// holds the score of group g.
DEVICE void keep_best_groups(const RouteArgs& args, RouterKeys& keys) {
    u32 size = args.experts / args.groups;
    u32 own = 0;
    for (u32 group = 0; group < args.groups; group++) {
        u32 first = 0;
        u32 second = 0;
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            u32 key = 32u * i + LANE - group * size < size ? keys.at[i] : 0;
            second = max(second, min(first, key));
            first = max(first, key);
        }
        u32 best = warp_max(first);
        u32 holders = warp_sum((u32)(first == best));
        u32 next = warp_max(first == best && holders == 1 ? second : first);
        if ((u32)LANE == group)
            own = ordered(unordered(best) + unordered(next));
    }
    u32 better = 0;
    for (u32 group = 0; group < args.groups; group++) {
        u32 other = shuffle(own, group);
        better += other > own || (other == own && group < (u32)LANE);
    }
    u32 kept = warp_sum((u32)(better < args.kept_groups) << LANE);
    UNROLL
    for (int i = 0; i < EXPERTS / 32; i++) {
        if (!(kept >> (32u * i + LANE) / size % 32 & 1))
            keys.at[i] = 0;
    }
}

DEVICE RouterKeys load_keys(const RouteArgs& args, u32 token) {
    RouterKeys keys;
    UNROLL
    for (int i = 0; i < EXPERTS / 32; i++)
        keys.at[i] = 32u * i + LANE < args.experts
                         ? max(ordered(args.scores[(u64)token * args.score_stride + 32 * i + LANE]), 1u)
                         : 0;
    if (args.selection_bias) {
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            if (keys.at[i])
                keys.at[i] = max(ordered(sigmoid(unordered(keys.at[i])) + args.selection_bias[32 * i + LANE]), 1u);
        }
    }
    if (args.groups)
        keep_best_groups(args, keys);
    return keys;
}

// Takes the `count` best experts out of the keys, and gives lane i the i-th.
DEVICE Choice take_best(RouterKeys& keys, u32 count) {
    Choice choice = {};
    for (u32 rank = 0; rank < count; rank++) {
        u64 best = 0;
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            if (keys.at[i] > best >> 32)
                best = (u64)keys.at[i] << 32 | ~(32u * i + LANE);
        }
        best = warp_max(best);
        UNROLL
        for (int i = 0; i < EXPERTS / 32; i++) {
            if (32u * i + LANE == ~(u32)best)
                keys.at[i] = 0;
        }
        if ((u32)LANE == rank)
            choice = {~(u32)best, unordered(best >> 32)};
    }
    return choice;
}

// Picks a token's experts, and puts each (token, expert) pair in its expert's list.
DEVICE void route_token(const RouteArgs& args, u32 token, u32* counts) {
    RouterKeys keys = load_keys(args, token);
    Choice choice = take_best(keys, args.top_k);
    float weight, total;
    if (args.is_sigmoid) {
        weight = (u32)LANE < args.top_k ? sigmoid(args.scores[(u64)token * args.score_stride + choice.expert]) : 0.0f;
        total = args.normalize ? fmaxf(warp_sum(weight), 1e-37f) : 1.0f;
    } else {
        float top = shuffle(choice.score, 0);
        total = weight = (u32)LANE < args.top_k ? expf(choice.score - top) : 0.0f;
        if (!args.normalize) {
            UNROLL
            for (int i = 0; i < EXPERTS / 32; i++)
                total += keys.at[i] ? expf(unordered(keys.at[i]) - top) : 0.0f;
        }
        total = warp_sum(total);
    }
    if ((u32)LANE >= args.top_k)
        return;
    if (args.expert_scales)
        weight *= args.expert_scales[choice.expert];
    u32 pair = token * args.top_k + LANE;
    args.routes[pair] = {weight / total * args.scale, NONE};
    args.pairs[choice.expert * args.tokens + atomicAdd(counts + choice.expert, 1u)] = pair;
}
