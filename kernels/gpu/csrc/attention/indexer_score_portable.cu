// The indexer's scores, as in indexer_score.cu, for any shape, which it reads from its arguments.
#include "attention/indexer.cuh"

KERNEL(indexer_score_portable, 256, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    pdl_begin();
    u32 index = blockIdx.y * blockDim.x / 32 + WARP;
    u32 groups = PAGE_TOKENS / all.group;
    if (index >= args.count)
        return;
    Row row = all.rows[all.first_row + index];
    u32 complete = complete_groups(args, row);
    if (complete <= all.budget)
        return;
    const float* queries = args.queries + (u64)(all.first_row + index) * args.heads * args.dim;
    for (u32 first = blockIdx.x * groups; first < complete; first += gridDim.x * groups) {
        u64 page = page_of(args, row, first * all.group);
        u32 count = min(complete - first, groups);
        for (u32 four = 0; four < count; four += 4) {
            u32 group = four + LANE / 8;
            const float* key = key_in(args, page, (min(group, count - 1) + 1) * all.group - 1);
            float score = 0;
            for (u32 head = 0; head < args.heads; head++) {
                float sum = 0;
                for (u32 dim = LANE % 8; dim < args.dim; dim += 8)
                    sum = fmaf(queries[head * args.dim + dim], key[dim], sum);
                score += fmaxf(warp_sum<8>(sum), 0.0f);
            }
            if (LANE % 8 == 0 && group < count)
                args.scores[(u64)index * args.max_groups + first + group] = score;
        }
    }
}
