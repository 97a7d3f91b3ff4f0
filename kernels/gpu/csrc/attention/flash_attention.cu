// FlashAttention on bf16 tensor cores (mma.sync) over the paged KV cache, for prefill and for split-KV decode (flash
// decoding). With SPLIT, all warps have the same rows, and share out the keys of a page.
#define F16_FRAGMENTS false
#include "attention/flash_tiles.cuh"
#include "attention/kv_copies.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = SPLIT ? 16 : 16 * WARPS;
constexpr int KEYS = SPLIT ? PAGE_TOKENS / WARPS : PAGE_TOKENS;
constexpr int STRIDE = 2 * DIM + 16;
constexpr int COPIES = DIM / COPY_VALUES;

// Tokens past the end are zeroed: a page's old contents may hold NaN, which a weight of 0 would not hide.
// `source(index)` is where the index-th copy of the page comes from.
template <class Source>
DEVICE void fetch_page(u8* to, Source source, u32 tokens) {
    UNROLL
    for (int index = threadIdx.x, i = 0; i < (PAGE_TOKENS * COPIES + THREADS - 1) / THREADS; i++, index += THREADS) {
        if (PAGE_TOKENS * COPIES % THREADS == 0 || index < (int)PAGE_TOKENS * COPIES)
            copy_async(to + index / COPIES * STRIDE + index % COPIES * COPY_BYTES, source(index),
                       (u32)index / COPIES < tokens);
    }
}

// Joins the warps' results through shared memory into this split's record.
DEVICE void write_partials(const AttentionArgs& args, float* shared, u32 group, const float (&result)[DIM / 8][4],
                           const Softmax& softmax) {
    constexpr int RECORD = DIM + 2;
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = FRAGMENT_ROW + 8 * r;
        float total = row_sum(softmax.total[r]);
        if (row < group)
            write_record(shared + (WARP * 16 + row) * RECORD, result, r, softmax.largest[r], total);
    }
    __syncthreads();
    for (u32 row = WARP; row < group; row += WARPS) {
        float top = NEGATIVE_INFINITY;
        float weights[WARPS];
        UNROLL
        for (int w = 0; w < WARPS; w++)
            top = fmaxf(top, shared[(w * 16 + row) * RECORD + DIM]);
        UNROLL
        for (int w = 0; w < WARPS; w++)
            weights[w] = exp2f(shared[(w * 16 + row) * RECORD + DIM] - top);
        float* out = partial_of(args, blockIdx.z, blockIdx.y * group + row, blockIdx.x);
        for (int i = LANE; i < RECORD; i += 32) {
            float sum = 0;
            UNROLL
            for (int w = 0; w < WARPS; w++)
                sum += weights[w] * shared[(w * 16 + row) * RECORD + i];
            out[i] = i == DIM ? top : sum;
        }
    }
}

KERNEL(flash_attention, THREADS, 1, AttentionArgs) {
    DYNAMIC_SHARED(shared);
    u8* queries = shared;
    u8* keys = queries + ROWS * STRIDE;
    u8* values = keys + PAGE_TOKENS * STRIDE;
    QueryTile tile = query_tile(args, ROWS);
    if (is_empty(tile))
        return pdl_wait();
    auto fetch = [&](u32 wanted, bool of_values) {
        u32 start = wanted * PAGE_TOKENS;
        if (start < tile.length) {
#if GROUP
            auto source = [&](u32 index) {
                u32 token = min(start + index / COPIES, tile.length - 1);
                return chosen_token(args, blockIdx.z, token, GROUP, tile.kv_head, of_values) +
                       index % COPIES * COPY_VALUES;
            };
#else
            auto source = [from = cached(args, tile.sequence, wanted, tile.kv_head, of_values)](int index) {
                return from + COPY_VALUES * index;
            };
#endif
            fetch_page(of_values ? values : keys, source, tile.length - start);
        }
        commit_copies();
    };
    u32 page = tile.first_page;
    // Only the pages of this step's tokens are still being written.
    bool early = SPLIT && !GROUP && (page + 1) * PAGE_TOKENS <= tile.sequence.position - tile.sequence.offset;
    if (early) {
        fetch(page, false);
        fetch(page, true);
    }
    pdl_begin();
    for (u32 index = threadIdx.x; index < ROWS * VECTORS; index += THREADS)
        copy_async(queries + index / VECTORS * STRIDE + index % VECTORS * 16,
                   query_of(args, tile, index / VECTORS) + index % VECTORS * 8);
    if (early) {
        commit_copies();
        commit_copies();
    } else {
        fetch(page, false);
        fetch(page, true);
    }

    u32 warp_row = SPLIT ? 0 : 16 * WARP;
    u32 first_key = SPLIT ? KEYS * WARP : 0;
    Softmax softmax = begin_softmax(args, tile, warp_row);
    float result[DIM / 8][4] = {};
    for (; page * PAGE_TOKENS < tile.length; page += tile.page_step) {
        await_copies<1>();
        widen_copies<PAGE_TOKENS, COPIES, STRIDE, THREADS>(keys);
        __syncthreads();
        float scores[KEYS / 8][4] = {};
        score_keys(scores, queries + warp_row * STRIDE, keys + first_key * STRIDE, STRIDE);
        __syncthreads();
        fetch(page + tile.page_step, false);
        weigh_scores(args, softmax, scores, page * PAGE_TOKENS + first_key, args.scale);
        rescale(result, softmax.shrink);

        await_copies<1>();
        widen_copies<PAGE_TOKENS, COPIES, STRIDE, THREADS>(values);
        __syncthreads();
        add_values(result, scores, values + first_key * STRIDE, STRIDE);
        __syncthreads();
        fetch(page + tile.page_step, true);
    }
    if (SPLIT)
        write_partials(args, (float*)keys, tile.group, result, softmax);
    else
        write_rows(args, tile, warp_row, softmax, result);
}
