// RoPE of the token indexer's queries, and the cache write of its key after LayerNorm and RoPE. A warp for each head of
// a token, and one for its key.
#include "attention/latent.cuh"
#include "attention/rope.cuh"

KERNEL(token_indexer_prepare, 128, 1, TokenIndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 head = blockIdx.y * 4 + WARP;
    u32 dims = all.head_dim;
    Row row = all.rows[blockIdx.x];
    Sequence sequence = all.sequences[row.sequence];
    bf16* entry = entry_of(all, sequence.first_page, row.position, dims);
    pdl_begin();
    bool query = head < all.heads;
    if (head > all.heads || (query && row.position < all.budget))
        return;
    u64 index = (u64)blockIdx.x * all.heads + head;
    const float* in = query ? all.input + index * dims : args.keys + (u64)blockIdx.x * (dims + all.heads);
    bf16* out = query ? all.queries + index * dims : entry;
    float mean = 0;
    float factor = 1;
    if (!query) {
        for (u32 dim = LANE; dim < dims; dim += 32)
            mean += in[dim];
        mean = warp_sum(mean) / dims;
        factor = rms_factor(all, dims, [&](u32 dim) { return in[dim] - mean; });
    }
    auto read = [&](u32 dim) {
        u32 at = stored_dim(all, args.interleaved, dim);
        return query ? in[at] : (in[at] - mean) * factor * all.key_norm[at] + args.bias[at];
    };
    scale_and_rope(all, dims, 1.0f, nullptr, all.rotated_pairs, rope_position_of(sequence, row.position), read,
                   [&](u32 dim, float turned) { out[dim] = to_bf16(turned); });
}
