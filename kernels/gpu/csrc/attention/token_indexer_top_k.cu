// The token indexer's top-k. A block for each row lists the positions of its best tokens, in rising order.
#include "attention/radix_select.cuh"

KERNEL(token_indexer_top_k, THREADS, 1, TokenIndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 tokens = all.rows[all.first_row + blockIdx.x].position + 1;
    float* chosen = args.chosen + (u64)(all.first_row + blockIdx.x) * all.budget;
    pdl_begin();
    if (tokens <= all.budget) {
        for (u32 place = threadIdx.x; place < all.budget; place += THREADS)
            chosen[place] = place;
        return;
    }
    list_best(args.scores + (u64)blockIdx.x * args.max_tokens, tokens, all.budget,
              [&](u32 place, u32 position) { chosen[place] = position; });
}
