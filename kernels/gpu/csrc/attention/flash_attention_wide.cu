// FlashAttention on bf16 tensor cores for heads whose results do not fit one warp's registers, for prefill and for
// split-KV decode. SLICES warps share 16 rows, and each takes DIM dimensions of their queries, keys and values. They
// add up their scores through shared memory, all in one order, so that all have the same weights. Queries stay in
// registers, and keys and values come half a page at a time.
#define F16_FRAGMENTS false
#define GROUP 0
#include "attention/flash_tiles.cuh"
#include "attention/kv_copies.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = 16 * WARPS / SLICES;
constexpr int KEYS = PAGE_TOKENS / 2;
constexpr int HEAD_VECTORS = SLICES * VECTORS;
constexpr int COPIES = SLICES * DIM / COPY_VALUES;
constexpr int STRIDE = 16 * HEAD_VECTORS + 16;

// Fetches the keys or values from `first` on. Tokens past the end are zeroed: a page's old contents may hold NaN, which
// a weight of 0 would not hide.
DEVICE void fetch_keys(const AttentionArgs& args, const QueryTile& tile, u8* to, u32 first, bool of_values) {
    if (first < tile.length) {
        const Cached* from = cached(args, tile.sequence, first / PAGE_TOKENS, tile.kv_head, of_values) +
                             first % PAGE_TOKENS * 8 * HEAD_VECTORS;
        _Pragma("unroll 4")
        for (u32 index = threadIdx.x; index < KEYS * COPIES; index += THREADS)
            copy_async(to + index / COPIES * STRIDE + index % COPIES * COPY_BYTES, from + COPY_VALUES * index,
                       first + index / COPIES < tile.length);
    }
    commit_copies();
}

// Leaves a warp's slice of its rows in their split's records.
DEVICE void write_slices(const AttentionArgs& args, const QueryTile& tile, u32 warp_row, u32 first_dim,
                         const Softmax& softmax, const float (&result)[DIM / 8][4]) {
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = tile.first_row + warp_row + FRAGMENT_ROW + 8 * r;
        float total = row_sum(softmax.total[r]);
        if (row >= tile.rows)
            continue;
        u32 owner = SPLIT ? blockIdx.z : tile.sequence.first_row + row / tile.group;
        float* record = partial_of(args, owner, tile.kv_head * tile.group + row % tile.group, tile.split);
        UNROLL
        for (int n = 0; n < DIM / 8; n++)
            *(float2*)(record + first_dim + 8 * n + FRAGMENT_COLUMN) =
                make_float2(result[n][2 * r], result[n][2 * r + 1]);
        if (first_dim + FRAGMENT_COLUMN == 0)
            *(float2*)(record + SLICES * DIM) = make_float2(softmax.largest[r], total);
    }
}

KERNEL(flash_attention_wide, THREADS, 1, AttentionArgs) {
    DYNAMIC_SHARED(shared);
    u8* keys = shared;
    u8* values = keys + KEYS * STRIDE;
    // [warp][tile of scores][lane]
    float4* shares = (float4*)(values + KEYS * STRIDE) + LANE;
    QueryTile tile = query_tile(args, ROWS);
    if (is_empty(tile))
        return pdl_wait();
    u32 warp_row = WARP / SLICES * 16;
    u32 first_dim = WARP % SLICES * DIM;
    u32 first = tile.first_page * PAGE_TOKENS;
    pdl_begin();
    fetch_keys(args, tile, keys, first, false);
    fetch_keys(args, tile, values, first, true);
    Fragment queries[DIM / 16];
    UNROLL
    for (int r = 0; r < 2; r++) {
        const bf16* query = query_of(args, tile, warp_row + FRAGMENT_ROW + 8 * r) + first_dim + FRAGMENT_COLUMN;
        UNROLL
        for (int i = 0; i < DIM / 8; i++)
            queries[i / 2].pairs[i % 2 * 2 + r] = *(const u32*)(query + 8 * i);
    }

    Softmax softmax = begin_softmax(args, tile, warp_row);
    float result[DIM / 8][4] = {};
    while (first < tile.length) {
        u32 next = first + KEYS + (first % PAGE_TOKENS ? (tile.page_step - 1) * PAGE_TOKENS : 0);
        await_copies<1>();
        widen_copies<KEYS, COPIES, STRIDE, THREADS>(keys);
        __syncthreads();
        float scores[KEYS / 8][4] = {};
        UNROLL
        for (int k = 0; k < DIM / 16; k++) {
            UNROLL
            for (int n = 0; n < KEYS / 16; n++)
                multiply_by_rows(scores + 2 * n, queries[k], keys + 16 * n * STRIDE + 2 * first_dim + 32 * k, STRIDE);
        }
        UNROLL
        for (int n = 0; n < KEYS / 8; n++)
            shares[(WARP * (KEYS / 8) + n) * 32] = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
        __syncthreads();
        fetch_keys(args, tile, keys, next, false);
        UNROLL
        for (int n = 0; n < KEYS / 8; n++) {
            UNROLL
            for (int slice = 0; slice < SLICES; slice++) {
                float4 share = shares[((WARP / SLICES * SLICES + slice) * (KEYS / 8) + n) * 32];
                float parts[4] = {share.x, share.y, share.z, share.w};
                UNROLL
                for (int i = 0; i < 4; i++)
                    scores[n][i] = slice ? scores[n][i] + parts[i] : parts[i];
            }
        }
        weigh_scores(args, softmax, scores, first, args.scale);
        rescale(result, softmax.shrink);

        await_copies<1>();
        widen_copies<KEYS, COPIES, STRIDE, THREADS>(values);
        __syncthreads();
        add_values(result, scores, values + 2 * first_dim, STRIDE);
        __syncthreads();
        fetch_keys(args, tile, values, next, true);
        first = next;
    }
    if (SPLIT || PARTIAL)
        return write_slices(args, tile, warp_row, first_dim, softmax, result);
    AttentionArgs sliced = args;
    sliced.out += first_dim;
    sliced.gate_start += first_dim;
    write_rows(sliced, tile, warp_row, softmax, result);
}
