// FlashAttention for prefill on the f16 tensor cores of Volta and Turing. They have no cp.async and little shared
// memory, so keys and values take turns in one buffer of half a page, while the next tile waits in registers. Each tile
// is scaled into f16 on its way there.
#define F16_FRAGMENTS true
#define SPLIT 0
#define GROUP 0
#include "attention/flash_tiles.cuh"
#include "platform/f16_scaling.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = 16 * WARPS;
constexpr int KEYS = PAGE_TOKENS / 2;
constexpr int STRIDE = 2 * DIM + 16;

// A thread's share of a tile of COUNT heads.
template <int COUNT>
struct Share {
    static constexpr int HELD = (COUNT * VECTORS + THREADS - 1) / THREADS;
    Words vectors[HELD];
};

DEVICE Words load_vector(const bf16* from) {
    return *(const Words*)from;
}
#if KV_FP8
DEVICE Words load_vector(const Cached* from) {
    uint4 values = load_eight(from);
    Words words;
    UNROLL
    for (int i = 0; i < 4; i++)
        words[i] = word(values, i);
    return words;
}
#endif

// `head(i)` is where the tile's i-th head lies.
template <int COUNT, class Head>
DEVICE void load_share(Share<COUNT>& share, Head head) {
    UNROLL
    for (int i = 0; i < share.HELD; i++) {
        u32 index = min(threadIdx.x + i * THREADS, COUNT * VECTORS - 1u);
        share.vectors[i] = load_vector(head(index / VECTORS) + index % VECTORS * 8);
    }
}

// Stores a tile once every warp is done with what the buffer held. Returns its unit, which is no less than `unit`.
template <int COUNT>
DEVICE float store_share(u8* buffer, const Share<COUNT>& share, float unit = MIN_UNIT) {
    __shared__ float tops[WARPS];
    float top = 0;
    UNROLL
    for (int i = 0; i < share.HELD; i++)
        top = largest_of(top, share.vectors[i]);
    top = warp_max(top);
    if (LANE == 0)
        tops[WARP] = top;
    __syncthreads();
    UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        top = fmaxf(top, tops[warp]);
    unit = unit_for(top, unit);
    UNROLL
    for (int i = 0; i < share.HELD; i++) {
        u32 index = threadIdx.x + i * THREADS;
        if (index < COUNT * VECTORS)
            *(Words*)(buffer + index / VECTORS * STRIDE + index % VECTORS * 16) = to_f16(share.vectors[i], unit);
    }
    __syncthreads();
    return unit;
}

KERNEL(flash_attention_f16, THREADS, 1, AttentionArgs) {
    DYNAMIC_SHARED(shared);
    u8* queries = shared;
    u8* buffer = queries + ROWS * STRIDE;
    QueryTile tile = query_tile(args, ROWS);
    if (is_empty(tile))
        return;
    Share<ROWS> query_share;
    load_share(query_share, [&](u32 row) { return query_of(args, tile, row); });
    float scale = args.scale * store_share(queries, query_share);

    Share<KEYS> share;
    // Tokens past the end repeat the last: a page's old contents may hold NaN, which a weight of 0 would not hide.
    auto fetch = [&](u32 first, bool of_values) {
        const Cached* page = cached(args, tile.sequence, first / PAGE_TOKENS, tile.kv_head, of_values);
        load_share(share, [&](u32 token) { return page + min(first + token, tile.length - 1) % PAGE_TOKENS * DIM; });
    };
    Softmax softmax = begin_softmax(args, tile, 16 * WARP);
    // In the values' unit, which only grows.
    float result[DIM / 8][4] = {};
    float value_unit = MIN_UNIT;
    u32 first = tile.first_page * PAGE_TOKENS;
    fetch(first, false);
    while (first < tile.length) {
        float key_unit = store_share(buffer, share);
        fetch(first, true);
        float scores[KEYS / 8][4] = {};
        score_keys(scores, queries + 16 * WARP * STRIDE, buffer, STRIDE);
        weigh_scores(args, softmax, scores, first, scale * key_unit);

        float unit = store_share(buffer, share, value_unit);
        first += KEYS + (first % PAGE_TOKENS ? (tile.page_step - 1) * PAGE_TOKENS : 0);
        if (first < tile.length)
            fetch(first, false);
        float ratio = value_unit * reciprocal_unit(unit);
        value_unit = unit;
        rescale(result, {softmax.shrink[0] * ratio, softmax.shrink[1] * ratio});
        add_values(result, scores, buffer, STRIDE);
    }
    rescale(result, {value_unit, value_unit});
    write_rows(args, tile, 16 * WARP, softmax, result);
}
