// The token indexer's scores on bf16 tensor cores. A warp holds one row's HEADS queries in registers, and takes every
// gridDim.x-th page. A lane reads 16 bytes of a key as they lie in memory, and the same dimensions of the queries. The
// warps of a block have neighbouring rows, so they find each other's keys in the cache.
#include "attention/latent.cuh"
#include "attention/ranking_key.cuh"

constexpr int TILES = HEADS / 16;
constexpr int VECTORS = DIM / 32;

KERNEL(token_indexer_score, 256, 1, TokenIndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 index = blockIdx.y * blockDim.x / 32 + WARP;
    if (index >= args.count)
        return pdl_wait();
    u64 own = all.first_row + index;
    Row row = all.rows[own];
    if (row.position < all.budget || blockIdx.x * PAGE_TOKENS > row.position)
        return pdl_wait();
    u32 first_page = all.sequences[row.sequence].first_page;
    pdl_begin();
    uint4 queries[2 * TILES][VECTORS];
    float weights[2 * TILES];
    UNROLL
    for (int i = 0; i < 2 * TILES; i++) {
        u32 head = 8 * i + LANE / 4;
        weights[i] = args.keys[own * (DIM + HEADS) + DIM + head];
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            queries[i][v] = ((const uint4*)(all.queries + (own * HEADS + head) * DIM))[4 * v + LANE % 4];
    }
    u32* scores = args.scores + (u64)index * args.max_tokens;
    for (u32 first = blockIdx.x * PAGE_TOKENS; first <= row.position; first += gridDim.x * PAGE_TOKENS) {
        // A whole page is there to read, and the scores of tokens past the row's own are dropped.
        const uint4* page = (const uint4*)entry_of(all, first_page, first, DIM);
        _Pragma("unroll 4")
        for (u32 eight = 0; eight < PAGE_TOKENS; eight += 8) {
            uint4 key[VECTORS];
            UNROLL
            for (int v = 0; v < VECTORS; v++)
                key[v] = page[(eight + LANE / 4) * (DIM / 8) + 4 * v + LANE % 4];
            float sums[2] = {};
            UNROLL
            for (int tile = 0; tile < TILES; tile++) {
                float matches[4] = {};
                UNROLL
                for (int step = 0; step < 2 * VECTORS; step++) {
                    const uint4& upper = queries[2 * tile][step / 2];
                    const uint4& lower = queries[2 * tile + 1][step / 2];
                    int at = step % 2 * 2;
                    u32 left[4] = {word(upper, at), word(lower, at), word(upper, at + 1), word(lower, at + 1)};
                    mma(matches, left, word(key[step / 2], at), word(key[step / 2], at + 1));
                }
                UNROLL
                for (int i = 0; i < 4; i++)
                    sums[i % 2] = fmaf(weights[2 * tile + i / 2], fmaxf(matches[i], 0.0f), sums[i % 2]);
            }
            UNROLL
            for (int i = 0; i < 2; i++) {
                UNROLL
                for (int mask = 4; mask < 32; mask *= 2)
                    sums[i] += shuffle_xor(sums[i], mask);
            }
            u32 token = first + eight + LANE % 4 * 2 + LANE / 4;
            if (LANE < 8 && token <= row.position)
                scores[token] = ranking_key(LANE < 4 ? sums[0] : sums[1]);
        }
    }
}
