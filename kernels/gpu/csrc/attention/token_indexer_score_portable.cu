// The token indexer's scores, as in token_indexer_score.cu, for any shape. A lane takes a token, and eight heads at a
// time.
#include "attention/latent.cuh"
#include "attention/ranking_key.cuh"

constexpr int HEADS = 8;

KERNEL(token_indexer_score_portable, 256, 1, TokenIndexArgs) {
    const AttentionArgs& all = args.attention;
    pdl_begin();
    u32 index = blockIdx.y * blockDim.x / 32 + WARP;
    if (index >= args.count)
        return;
    u64 own = all.first_row + index;
    Row row = all.rows[own];
    if (row.position < all.budget)
        return;
    u32 dims = all.head_dim;
    const bf16* queries = all.queries + own * all.heads * dims;
    const float* weights = args.keys + own * (dims + all.heads) + dims;
    for (u32 token = blockIdx.x * 32 + LANE; token <= row.position; token += gridDim.x * 32) {
        const bf16* key = entry_of(all, all.sequences[row.sequence].first_page, token, dims);
        float score = 0;
        for (u32 first = 0; first < all.heads; first += HEADS) {
            float sums[HEADS] = {};
            for (u32 dim = 0; dim < dims; dim++) {
                float value = bf16_value(key[dim]);
                UNROLL
                for (int h = 0; h < HEADS; h++)
                    sums[h] = fmaf(bf16_value(queries[min(first + h, all.heads - 1) * dims + dim]), value, sums[h]);
            }
            UNROLL
            for (int h = 0; h < HEADS; h++) {
                if (first + h < all.heads)
                    score = fmaf(weights[first + h], fmaxf(sums[h], 0.0f), score);
            }
        }
        args.scores[(u64)index * args.max_tokens + token] = ranking_key(score);
    }
}
