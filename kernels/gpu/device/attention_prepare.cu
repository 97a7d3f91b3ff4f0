// Normalizes and rotates queries and keys, and files keys and values in the cache. A warp for each head of a token.
#include "attention.cuh"

KERNEL(128, 1, AttentionArgs) {
    u32 head = blockIdx.y * 4 + WARP, dims = args.head_dim;
    Row row = args.rows[blockIdx.x];
    if (head >= args.heads + 2 * args.kv_heads) return await_previous();
    bool query = head < args.heads, value = head >= args.heads + args.kv_heads;
    u32 slot = query ? head << args.gated : head + args.heads * args.gated;
    const float* in = args.input + (u64)blockIdx.x * args.input_width + slot * dims;
    bf16* out = query ? args.queries + head_index(args, blockIdx.x, head)
                      : cached(args, args.sequences[row.sequence], row.position / PAGE_TOKENS,
                               (head - args.heads) % args.kv_heads, value) + row.position % PAGE_TOKENS * dims;
    const float* weight = value ? nullptr : query ? args.query_norm : args.key_norm;
    begin();

    float factor = 1;
    if (weight) {
        float squares = 0;
        _Pragma("unroll 8") for (u32 dim = LANE; dim < dims; dim += 32) squares += in[dim] * in[dim];
        factor = rsqrtf(warp_sum(squares) / dims + args.eps);
    }
    auto normalized = [&](u32 dim) { return weight ? in[dim] * factor * weight[dim] : in[dim]; };
    u32 pairs = value ? 0 : args.rotated_pairs;
    for (u32 dim = LANE; dim < pairs; dim += 32) {
        float sine, cosine, a = normalized(dim) * args.rotary_scale, b = normalized(dim + pairs) * args.rotary_scale;
        sincosf(row.position * args.frequencies[dim], &sine, &cosine);
        out[dim] = to_bf16(a * cosine - b * sine);
        out[dim + pairs] = to_bf16(b * cosine + a * sine);
    }
    for (u32 first = 2 * pairs + LANE; first < dims; first += 8 * 32) {
        float held[8];
        UNROLL for (int i = 0; i < 8; i++) held[i] = normalized(min(first + 32 * i, dims - 1));
        UNROLL for (int i = 0; i < 8; i++)
            if (first + 32 * i < dims) out[first + 32 * i] = to_bf16(held[i]);
    }
}
