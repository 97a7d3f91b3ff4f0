// The indexer's scores for choices by head: the largest product of a head's query with a group's keys. A warp takes one
// row and every gridDim.x-th group, and eight lanes share a key.
#include "attention/indexer_queries.cuh"
#include "attention/ranking_key.cuh"

KERNEL(indexer_max_score, 256, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 index = blockIdx.y * blockDim.x / 32 + WARP;
    if (index >= args.count)
        return pdl_wait();
    Row row = all.rows[all.first_row + index];
    u32 complete = complete_groups(args, row);
    if (complete <= all.budget || blockIdx.x >= complete)
        return pdl_wait();
    pdl_begin();
    Values queries[HEADS][PARTS];
    load_queries(queries, args, index);
    for (u32 group = blockIdx.x; group < complete; group += gridDim.x) {
        float best[HEADS];
        UNROLL
        for (int h = 0; h < HEADS; h++)
            best[h] = NEGATIVE_INFINITY;
        for (u32 first = group * GROUP; first < (group + 1) * GROUP; first += PAGE_TOKENS) {
            constexpr u32 RUN = GROUP < PAGE_TOKENS ? GROUP : PAGE_TOKENS;
            u64 page = page_of(args, row, first);
            _Pragma("unroll 4")
            for (u32 four = 0; four < RUN; four += 4) {
                float sums[HEADS] = {};
                add_products(sums, queries, key_in(args, page, first + min(four + LANE / 8, RUN - 1)));
                UNROLL
                for (int h = 0; h < HEADS; h++)
                    best[h] = fmaxf(best[h], warp_sum<8>(sums[h]));
            }
        }
        UNROLL
        for (int h = 0; h < HEADS; h++) {
            u32 score = ranking_key(warp_max(best[h]));
            if (LANE == 0)
                ((u32*)args.scores)[((u64)index * HEADS + h) * args.max_groups + group] = score;
        }
    }
}
