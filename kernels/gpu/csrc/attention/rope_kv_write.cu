// Fused QK norm, RoPE and KV cache write. A warp for each head of a token.
#include "attention/attention.cuh"
#include "attention/rope.cuh"

KERNEL(rope_kv_write, 128, 1, AttentionArgs) {
    u32 head = blockIdx.y * 4 + WARP;
    u32 dims = args.head_dim;
    Row row = args.rows[blockIdx.x];
    if (head >= args.heads + 2 * args.kv_heads)
        return pdl_wait();
    bool query = head < args.heads;
    bool value = head >= args.heads + args.kv_heads;
    u32 kv_head = (head - args.heads) % args.kv_heads;
    u32 start = query ? head * args.query_stride : (value ? args.value_start : args.key_start) + kv_head * dims;
    const float* in = args.input + (u64)blockIdx.x * args.input_width + start;
    void* out = query ? (void*)(args.queries + head_index(args, blockIdx.x, head))
                      : cached(args, args.sequences[row.sequence], row.position / PAGE_TOKENS, kv_head, value) +
                            row.position % PAGE_TOKENS * dims;
    auto write = [&](u32 dim, float turned) {
        if (KV_FP8 && !query)
            ((Cached*)out)[dim] = to_cached(turned);
        else
            ((bf16*)out)[dim] = to_bf16(turned);
    };
    const float* weight = value ? nullptr : query ? args.query_norm : args.key_norm;
    RopePosition rope_position = rope_position_of(args.sequences[row.sequence], row.position);
    float factor = 1;
    if (query && args.temperature_beta != 0)
        factor += args.temperature_beta * log1pf((float)(rope_position.time / args.temperature_period));
    pdl_begin();
    auto read = [&](u32 dim) { return in[dim]; };
    if (weight && args.norm_factors) {
        factor *= args.norm_factors[2 * blockIdx.x + !query];
        weight += (query ? head : kv_head) * dims;
    } else if (weight || args.normalizes_values) {
        factor *= rms_factor(args, dims, read);
    }
    scale_and_rope(args, dims, factor, weight, value ? 0 : args.rotated_pairs, rope_position, read, write);
}
