// RoPE of MLA's queries, and the cache write of its normalized latent and rotary key. A warp for each head of a token,
// and one for its cache entry.
#include "attention/latent.cuh"
#include "attention/rope.cuh"

KERNEL(latent_prepare, 128, 1, LatentArgs) {
    const AttentionArgs& all = args.attention;
    u32 head = blockIdx.y * 4 + WARP;
    u32 rank = all.head_dim;
    u32 rotated = 2 * all.rotated_pairs;
    Row row = all.rows[blockIdx.x];
    Sequence sequence = all.sequences[row.sequence];
    bf16* entry = entry_of(all, sequence.first_page, row.position, rank + rotated);
    pdl_begin();
    if (head > all.heads)
        return;
    bool query = head < all.heads;
    u64 index = (u64)blockIdx.x * all.heads + head;
    const float* latent = args.latents + (u64)blockIdx.x * (rank + rotated);
    const float* in = query ? all.input + (index + 1) * all.query_stride - rotated : latent + rank;
    bf16* out = query ? all.queries + index * rotated : entry + rank;
    scale_and_rope(
        all, rotated, 1.0f, nullptr, all.rotated_pairs, rope_position_of(sequence, row.position),
        [&](u32 dim) { return in[stored_dim(all, args.interleaved, dim)]; },
        [&](u32 dim, float turned) { out[dim] = to_bf16(turned); });
    if (query)
        return;
    auto read = [&](u32 dim) { return latent[dim]; };
    scale_and_rope(all, rank, rms_factor(all, rank, read), all.key_norm, 0, RopePosition{}, read,
                   [&](u32 dim, float value) { entry[dim] = to_bf16(value); });
}
