// The indexer's top-k. A block for each choice lists where its best groups lie in the cache, in rising order and with
// the unfinished one last. The scores' bits order them.
#include "attention/indexer.cuh"
#include "attention/radix_select.cuh"

KERNEL(indexer_top_k, THREADS, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    Row row = all.rows[all.first_row + blockIdx.x];
    u32 complete = complete_groups(args, row);
    u32 budget = all.budget;
    const u64* pages = all.pages + all.sequences[row.sequence].first_page;
    u64 choice = blockIdx.x * gridDim.y + blockIdx.y;
    u32 runs = divide_up(all.group, PAGE_TOKENS);
    auto list = [&](u32 place, u32 group) {
        for (u32 run = 0; run < runs; run++) {
            // The unfinished group may lack a page.
            u32 position = min(group * all.group + run * PAGE_TOKENS, row.position);
            u64 keys = pages[position / PAGE_TOKENS] + all.page_offset;
            all.chosen[(choice * (budget + 1) + place) * runs + run] =
                keys + position % PAGE_TOKENS * all.head_dim * all.cached_bytes;
        }
    };
    pdl_begin();
    if (complete <= budget) {
        for (u32 group = threadIdx.x; group <= complete; group += THREADS)
            list(group, group);
        return;
    }
    const u32* scores = (const u32*)args.scores + choice * args.max_groups;
    list_best(scores, complete, budget, list);
    if (threadIdx.x == 0)
        list(budget, complete);
}
