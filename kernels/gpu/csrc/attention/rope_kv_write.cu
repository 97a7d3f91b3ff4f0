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
    u32 slot = query ? head << args.gated : head + args.heads * args.gated;
    const float* in = args.input + (u64)blockIdx.x * args.input_width + slot * dims;
    bf16* out = query ? args.queries + head_index(args, blockIdx.x, head)
                      : cached(args, args.sequences[row.sequence], row.position / PAGE_TOKENS,
                               (head - args.heads) % args.kv_heads, value) +
                            row.position % PAGE_TOKENS * dims;
    const float* weight = value ? nullptr : query ? args.query_norm : args.key_norm;
    u32 rope_position = row.position + args.sequences[row.sequence].rope_offset;
    pdl_begin();
    norm_and_rope(
        args, dims, weight, value ? 0 : args.rotated_pairs, rope_position, [&](u32 dim) { return in[dim]; },
        [&](u32 dim, float turned) { out[dim] = to_bf16(turned); });
}
