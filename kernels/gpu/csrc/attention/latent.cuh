// What the kernels of MLA and of its token indexer share. Their parts of a page are [token][dimension] in bf16.

DEVICE bf16* entry_of(const AttentionArgs& args, u32 first_page, u32 position, u32 width) {
    return (bf16*)(args.pages[first_page + position / PAGE_TOKENS] + args.page_offset) + position % PAGE_TOKENS * width;
}

// Where a head has what the NeoX layout has at `dim`. Queries and keys are both stored in that layout, which leaves
// their products as they are.
DEVICE u32 stored_dim(const AttentionArgs& args, bool interleaved, u32 dim) {
    u32 pairs = args.rotated_pairs;
    return !interleaved || dim >= 2 * pairs ? dim : dim < pairs ? 2 * dim : 2 * (dim - pairs) + 1;
}

// The rows that the block at this depth of the grid attends for. With a selection, a row counts as the last token of a
// sequence that holds only the tokens chosen for it.
DEVICE Sequence attending(const LatentArgs& args, u32 depth) {
    const AttentionArgs& all = args.attention;
    if (!args.by_row) {
        Sequence sequence = all.sequences[depth];
        sequence.rows = all.decode_rows ? 1 : sequence.rows;
        return sequence;
    }
    Row row = all.rows[all.first_row + depth];
    Sequence sequence = {};
    sequence.first_page = all.sequences[row.sequence].first_page;
    sequence.first_row = all.first_row + depth;
    sequence.rows = 1;
    sequence.position = args.selection ? min(row.position, all.budget - 1) : row.position;
    return sequence;
}

// The position of a token of such a sequence. Once it is held to the row's own, it is safe to read.
DEVICE float chosen_position(const LatentArgs& args, const Sequence& sequence, u32 token) {
    return args.selection[(u64)sequence.first_row * args.attention.budget + token];
}
DEVICE u32 held_to(float position, u32 last) {
    return min((u32)fminf(fmaxf(position, 0.0f), (float)last), last);
}

// Where a row's partial results lie among those that split_kv_merge.cu reads.
DEVICE u32 record_owner(const LatentArgs& args, u32 depth, u32 row) {
    return args.by_row || args.attention.decode_rows ? depth : row;
}
