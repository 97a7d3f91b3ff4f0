// The indexer's top-k. A block for each row lists where its best groups lie in the cache, in rising order and with the
// unfinished one last. Scores are not negative, so their bits order them.
#include "attention/indexer.cuh"
#include "attention/radix_select.cuh"

KERNEL(indexer_top_k, THREADS, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    Row row = all.rows[all.first_row + blockIdx.x];
    u32 complete = complete_groups(args, row);
    u32 budget = all.budget;
    const u64* pages = all.pages + all.sequences[row.sequence].first_page;
    auto list = [&](u32 place, u32 group) {
        // An unfinished group of no tokens may have no page.
        u32 position = min(group * all.group, row.position);
        u64 keys = pages[position / PAGE_TOKENS] + all.page_offset;
        all.chosen[(u64)blockIdx.x * (budget + 1) + place] =
            keys + position % PAGE_TOKENS * all.head_dim * all.cached_bytes;
    };
    pdl_begin();
    if (complete <= budget) {
        for (u32 group = threadIdx.x; group <= complete; group += THREADS)
            list(group, group);
        return;
    }
    const u32* scores = (const u32*)args.scores + (u64)blockIdx.x * args.max_groups;
    list_best(scores, complete, budget, list);
    if (threadIdx.x == 0)
        list(budget, complete);
}
