// The indexer of sparse attention: where its keys lie.

// The indexer's part of a page is [token][dimension] in f32. A group's last token holds the key of the whole group in
// place of its own, which nothing needs again, unless choices are by head. Everything here is f32, as rounding would
// change which groups win.

DEVICE u64 page_of(const IndexArgs& args, const Row& row, u32 position) {
    const AttentionArgs& all = args.attention;
    return all.pages[all.sequences[row.sequence].first_page + position / PAGE_TOKENS];
}
DEVICE float* key_in(const IndexArgs& args, u64 page, u32 position) {
    return (float*)(page + args.page_offset) + position % PAGE_TOKENS * args.dim;
}
DEVICE u32 complete_groups(const IndexArgs& args, const Row& row) {
    return (row.position + 1 - args.attention.by_head) / args.attention.group;
}
