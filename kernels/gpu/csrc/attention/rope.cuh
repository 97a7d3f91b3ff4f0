// Rotary position embedding (RoPE) in the NeoX layout, fused with a head's RMSNorm.

// M-RoPE: the time of a token, and how far its row and its column lie beyond that. Text has neither.
struct RopePosition {
    u32 time, row, column;
};

DEVICE RopePosition rope_position_of(const Sequence& sequence, u32 position) {
    u32 offset = sequence.rope_offset;
    for (u32 index = 0; index < sequence.image_count; index++) {
        ImageSpan span = sequence.images[index];
        if (position < span.start || !span.columns)
            continue;
        if (position - span.start < span.len) {
            u32 block = (position - span.start) / (span.merge * span.merge);
            u32 within = (position - span.start) % (span.merge * span.merge);
            u32 blocks = span.columns / span.merge;
            return {span.start + offset, block / blocks * span.merge + within / span.merge,
                    block % blocks * span.merge + within % span.merge};
        }
        offset -= span.rope_lag;
    }
    return {position + offset, 0, 0};
}

// With a whole warp, what normalizes a head that `in(dim)` reads.
template <class In>
DEVICE float rms_factor(const AttentionArgs& args, u32 dims, In in) {
    float squares = 0;
    _Pragma("unroll 8")
    for (u32 dim = LANE; dim < dims; dim += 32)
        squares += in(dim) * in(dim);
    return rsqrtf(warp_sum(squares) / dims + args.eps);
}

// With a whole warp, multiplies a head by a factor and by any weight, and turns its first 2 · pairs dimensions to a
// position. `in(dim)` reads it, and `out(dim, value)` stores it.
template <class In, class Out>
DEVICE void scale_and_rope(const AttentionArgs& args, u32 dims, float factor, const float* weight, u32 pairs,
                           RopePosition position, In in, Out out) {
    auto normalized = [&](u32 dim) { return weight ? in(dim) * factor * weight[dim] : in(dim) * factor; };
    for (u32 dim = LANE; dim < pairs; dim += 32) {
        float sine;
        float cosine;
        float a = normalized(dim) * args.rotary_scale;
        float b = normalized(dim + pairs) * args.rotary_scale;
        u32 axis = (position.row || position.column) && args.axes ? args.axes[dim] : 0;
        u32 turns = position.time + (axis == 1 ? position.row : axis == 2 ? position.column : 0);
        sincosf(turns * args.frequencies[dim], &sine, &cosine);
        out(dim, a * cosine - b * sine);
        out(dim + pairs, b * cosine + a * sine);
    }
    for (u32 first = 2 * pairs + LANE; first < dims; first += 8 * 32) {
        float held[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            held[i] = normalized(min(first + 32 * i, dims - 1));
        UNROLL
        for (int i = 0; i < 8; i++) {
            if (first + 32 * i < dims)
                out(first + 32 * i, held[i]);
        }
    }
}
