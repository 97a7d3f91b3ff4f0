// The indexer's scores for sparse attention. Scores the complete groups of rows that have more than their budget. A
// warp takes one row and every gridDim.x-th page, and eight lanes share a group. The warps of a block have neighbouring
// rows, so they find each other's keys in the cache.
#include "attention/indexer_queries.cuh"

constexpr int GROUPS = PAGE_TOKENS / GROUP;

KERNEL(indexer_score, 256, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 index = blockIdx.y * blockDim.x / 32 + WARP;
    if (index >= args.count)
        return pdl_wait();
    Row row = all.rows[all.first_row + index];
    u32 complete = complete_groups(args, row);
    if (complete <= all.budget || blockIdx.x * GROUPS >= complete)
        return pdl_wait();
    pdl_begin();
    Values queries[HEADS][PARTS];
    load_queries(queries, args, index);
    for (u32 first = blockIdx.x * GROUPS; first < complete; first += gridDim.x * GROUPS) {
        u64 page = page_of(args, row, first * GROUP);
        u32 count = min(complete - first, (u32)GROUPS);
        _Pragma("unroll 4")
        for (u32 four = 0; four < GROUPS; four += 4) {
            u32 group = four + LANE / 8;
            const float* key = key_in(args, page, (min(group, count - 1) + 1) * GROUP - 1);
            float sums[HEADS] = {};
            float score = 0;
            add_products(sums, queries, key);
            UNROLL
            for (int h = 0; h < HEADS; h++)
                score += fmaxf(warp_sum<8>(sums[h]), 0.0f);
            if (LANE % 8 == 0 && group < count)
                args.scores[(u64)index * args.max_groups + first + group] = score;
        }
    }
}
