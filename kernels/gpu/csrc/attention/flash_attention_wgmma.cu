// FlashAttention for prefill on Hopper, with WGMMA and warp specialization, as in FlashAttention-3. A consumer takes 64
// rows. While it weighs a page's scores, the tensor cores add up the values of the page before, and then work for the
// other consumer.
#define F16_FRAGMENTS false
#define SPLIT 0
#define GROUP 0
#include "attention/flash_tiles.cuh"
#include "platform/warp_specialization.cuh"

constexpr int ROWS = 128;
constexpr int STAGES = 2;
// A tile is 64 heads, in DIM / 64 panels: a page of keys or of values, or a consumer's queries.
constexpr int PANEL_BYTES = 64 * 128;
constexpr int TILE_BYTES = DIM / 64 * PANEL_BYTES;
static_assert(PAGE_TOKENS == 64);

struct Tiles {
    u8 queries[2][TILE_BYTES], keys[STAGES][TILE_BYTES], values[STAGES][TILE_BYTES];
};
struct Rings {
    Ring<STAGES> keys, values;
};

// Heads from `count` on are zeroed: a page's old contents may hold NaN, which a weight of 0 would not hide.
template <class Head>
DEVICE void fetch_tile(u8* tile, Head head, u32 count) {
    u32 vector = PRODUCER % 8;
    UNROLL
    for (int i = 0; i < 4; i++) {
        u32 row = PRODUCER / 8 + 16 * i;
        const bf16* from = head(row) + 8 * vector;
        UNROLL
        for (int panel = 0; panel < DIM / 64; panel++)
            copy_async(tile + swizzled(PRODUCER / 8, vector) + 16 * i * 128 + panel * PANEL_BYTES, from + 64 * panel,
                       row < count);
    }
}

// Keys run a page ahead of values, as they are used. The queries arrive with the first.
DEVICE void produce(const AttentionArgs& args, const QueryTile& tile, u32 pages, Tiles& tiles, Rings& rings) {
    for (int half = 0; half < 2; half++)
        fetch_tile(tiles.queries[half], [&](u32 row) { return query_of(args, tile, 64 * half + row); }, 64);
    auto fetch = [&](u32 n, bool of_values) {
        u32 page = tile.first_page + n * tile.page_step;
        const bf16* from = cached(args, tile.sequence, page, tile.kv_head, of_values);
        Ring<STAGES>& ring = of_values ? rings.values : rings.keys;
        ring.await_empty(n);
        fetch_tile((of_values ? tiles.values : tiles.keys)[n % STAGES], [&](u32 token) { return from + token * DIM; },
                   tile.length - page * PAGE_TOKENS);
        ring.mark_copied(n);
    };
    fetch(0, false);
    for (u32 n = 0; n < pages; n++) {
        if (n + 1 < pages)
            fetch(n + 1, false);
        fetch(n, true);
    }
    commit_copies();
    await_copies<0>();
}

DEVICE void consume(const AttentionArgs& args, const QueryTile& tile, u32 pages, Tiles& tiles, Rings& rings) {
    int own = shuffle(threadIdx.x / WARPGROUP, 0);
    Softmax softmax = begin_softmax(args, tile, 16 * WARP);
    float result[DIM / 8][4] = {};
    float scores[8][4] = {};
    u32 weights[4][4];
    auto start_scores = [&](u32 n) {
        u64 queries = describe(tiles.queries[own]);
        u64 keys = describe(tiles.keys[n % STAGES]);
        pin_all<8>(scores);
        begin_wgmma();
        wgmma_from_shared<false>(scores, queries, keys);
        UNROLL
        for (int k = 1; k < DIM / 16; k++) {
            u32 offset = k / 4 * PANEL_BYTES + k % 4 * 32;
            wgmma_from_shared<true>(scores, advanced(queries, offset), advanced(keys, offset));
        }
        commit_wgmma();
    };
    auto finish_scores = [&](u32 n) {
        pin_all<8>(scores);
        rings.keys.release(n);
        weigh_scores(args, softmax, scores, (tile.first_page + n * tile.page_step) * PAGE_TOKENS, args.scale);
    };
    auto keep_weights = [&] {
        UNROLL
        for (int i = 0; i < 16; i++)
            weights[i / 4][i % 4] = as_left(scores + i / 4 * 2).pairs[i % 4];
        pin_all<4>(weights);
        pin_all<DIM / 8>(result);
    };
    auto start_values = [&](u32 n) {
        u64 values = describe(tiles.values[n % STAGES], PANEL_BYTES);
        begin_wgmma();
        UNROLL
        for (int k = 0; k < 4; k++)
            wgmma<DIM, true>(result, weights[k], advanced(values, 16 * k * 128));
        commit_wgmma();
    };
    auto finish_values = [&](u32 n) {
        await_wgmma<0>();
        pin_all<DIM / 8>(result);
        pin_all<4>(weights);
        rings.values.release(n);
    };

    rings.keys.await_full(0);
    share_with_tensor_cores();
    start_scores(0);
    await_wgmma<0>();
    finish_scores(0);
    keep_weights();
    for (u32 n = 1; n < pages; n++) {
        rings.keys.await_full(n);
        rings.values.await_full(n - 1);
        share_with_tensor_cores();
        start_scores(n);
        start_values(n - 1);
        await_wgmma<1>();
        finish_scores(n);
        finish_values(n - 1);
        rescale(result, softmax.shrink);
        keep_weights();
    }
    rings.values.await_full(pages - 1);
    share_with_tensor_cores();
    start_values(pages - 1);
    finish_values(pages - 1);
    write_rows(args, tile, 16 * WARP, softmax, result);
}

KERNEL(flash_attention_wgmma, THREADS, 1, AttentionArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ Rings rings;
    Tiles& tiles = *(Tiles*)first_panel(shared);
    QueryTile tile = query_tile(args, ROWS);
    if (is_empty(tile))
        return pdl_wait();
    u32 pages = divide_up(divide_up(tile.length, PAGE_TOKENS) - tile.first_page, tile.page_step);
    if (threadIdx.x == 0) {
        rings.keys.init();
        rings.values.init();
    }
    __syncthreads();
    pdl_begin();
    if (threadIdx.x >= CONSUMER_THREADS) {
        lower_registers<40>();
        produce(args, tile, pages, tiles, rings);
    } else {
        raise_registers<232>();
        consume(args, tile, pages, tiles, rings);
    }
}
