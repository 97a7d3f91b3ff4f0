// The indexer's scores, as in indexer_score.cu or indexer_max_score.cu, for any shape.
#include "attention/indexer.cuh"
#include "attention/ranking_key.cuh"

// A lane takes a token.
DEVICE void score_by_head(const IndexArgs& args, const Row& row, u32 index, const float* queries) {
    u32 size = args.attention.group;
    for (u32 group = blockIdx.x; group < complete_groups(args, row); group += gridDim.x) {
        for (u32 head = 0; head < args.heads; head++) {
            float best = NEGATIVE_INFINITY;
            for (u32 position = group * size + LANE; position < (group + 1) * size; position += 32) {
                const float* key = key_in(args, page_of(args, row, position), position);
                float sum = 0;
                for (u32 dim = 0; dim < args.dim; dim++)
                    sum = fmaf(queries[head * args.dim + dim], key[dim], sum);
                best = fmaxf(best, sum);
            }
            u32 score = ranking_key(warp_max(best));
            if (LANE == 0)
                ((u32*)args.scores)[((u64)index * args.heads + head) * args.max_groups + group] = score;
        }
    }
}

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
    if (all.by_head)
        return score_by_head(args, row, index, queries);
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
