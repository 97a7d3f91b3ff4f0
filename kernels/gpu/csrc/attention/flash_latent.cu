// FlashAttention for absorbed MLA on bf16 tensor cores: dense or over a selection, for prefill and for split-KV decode.
// A tile's rows are (token, head) pairs, and one copy of a cache entry in shared memory is both key and value.
//
// SLICES warps share 16 rows. Each takes a slice of the ENTRY dimensions of queries and entries, and then DIM of the
// latents'. They add up their scores through shared memory, all in one order, so that all have the same weights.
// Queries stay in registers, and entries come half a page at a time, double-buffered.
#define F16_FRAGMENTS false
#define GROUP 0
#define SPLIT false
#define PARTIAL false
#include "attention/flash_tiles.cuh"
#include "attention/latent.cuh"

constexpr int WARPS = LATENT_WARPS;
constexpr int ROWS = 16 * WARPS / SLICES;
constexpr int KEYS = PAGE_TOKENS / 2;
constexpr int RANK = SLICES * DIM;
constexpr int SLICE = ENTRY / SLICES;
constexpr int STRIDE = 2 * ENTRY + 16;

// The first token of the block's `step`-th half page.
DEVICE u32 first_token(const AttentionArgs& args, u32 step) {
    return (blockIdx.y + step / 2 * args.splits) * PAGE_TOKENS + step % 2 * KEYS;
}

// Eight threads fetch an entry. Tokens past the end are zeroed: a page's old contents may hold NaN, which a weight of 0
// would not hide.
DEVICE void fetch_entry(u8* tile, const bf16* entry, bool is_there) {
    UNROLL
    for (int i = 0; i < ENTRY / 64; i++)
        copy_async(tile + threadIdx.x / 8 * STRIDE + 128 * i + LANE % 8 * 16, entry + 64 * i + LANE % 8 * 8, is_there);
    commit_copies();
}

DEVICE void write_slice(const LatentArgs& args, const QueryTile& tile, u32 warp_row, const Softmax& softmax,
                        float (&result)[DIM / 8][4]) {
    AttentionArgs all = args.attention;
    u32 first_dim = WARP % SLICES * DIM;
    if (all.splits == 1) {
        all.out += first_dim;
        all.gated = false;
        return write_rows(all, tile, warp_row, softmax, result);
    }
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = tile.first_row + warp_row + FRAGMENT_ROW + 8 * r;
        float total = row_sum(softmax.total[r]);
        if (row >= tile.rows)
            continue;
        u32 owner = record_owner(args, blockIdx.z, tile.sequence.first_row + row / tile.group);
        float* record = partial_of(all, owner, row % tile.group, blockIdx.y);
        UNROLL
        for (int n = 0; n < DIM / 8; n++)
            *(float2*)(record + first_dim + 8 * n + FRAGMENT_COLUMN) =
                make_float2(result[n][2 * r], result[n][2 * r + 1]);
        if (first_dim + FRAGMENT_COLUMN == 0)
            *(float2*)(record + RANK) = make_float2(softmax.largest[r], total);
    }
}

KERNEL(flash_latent, 32 * WARPS, 1, LatentArgs) {
    static_assert(32 * WARPS == 8 * KEYS, "eight threads fetch each entry");
    DYNAMIC_SHARED(shared);
    // [warp][tile of scores][lane]
    float4* shares = (float4*)(shared + 2 * KEYS * STRIDE) + LANE;
    const AttentionArgs& all = args.attention;
    QueryTile tile = {};
    tile.sequence = attending(args, blockIdx.z);
    tile.group = all.heads;
    tile.rows = tile.sequence.rows * all.heads;
    // Later rows see more pages, so they start first.
    tile.first_row = (gridDim.x - 1 - blockIdx.x) * ROWS;
    tile.length = tile.sequence.position + (min(tile.rows, tile.first_row + ROWS) - 1) / all.heads + 1;
    tile.first_page = blockIdx.y;
    if (is_empty(tile))
        return pdl_wait();
    u32 last = all.rows[tile.sequence.first_row].position;
    pdl_begin();

    // A chosen position is read two steps before its entry is fetched, and its page's address one step before.
    auto token_at = [&](u32 step) { return min(first_token(all, step) + threadIdx.x / 8, tile.length - 1); };
    auto chosen_at = [&](u32 step) {
        return args.selection ? chosen_position(args, tile.sequence, token_at(step)) : 0.0f;
    };
    auto entry_at = [&](u32 step, float chosen) {
        return entry_of(all, tile.sequence.first_page, args.selection ? held_to(chosen, last) : token_at(step), ENTRY);
    };
    fetch_entry(shared, entry_at(0, chosen_at(0)), first_token(all, 0) + threadIdx.x / 8 < tile.length);
    const bf16* next_entry = entry_at(1, chosen_at(1));
    float next_chosen = chosen_at(2);

    u32 warp_row = WARP / SLICES * 16;
    u32 first_col = WARP % SLICES * SLICE;
    Fragment queries[SLICE / 16];
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = min(tile.first_row + warp_row + FRAGMENT_ROW + 8 * r, tile.rows - 1);
        u64 index = (u64)tile.sequence.first_row * all.heads + row;
        const bf16* absorbed = args.absorbed + index * RANK + FRAGMENT_COLUMN;
        const bf16* rotary = all.queries + index * (ENTRY - RANK) + FRAGMENT_COLUMN;
        UNROLL
        for (int i = 0; i < SLICE / 8; i++) {
            u32 col = first_col + 8 * i;
            queries[i / 2].pairs[i % 2 * 2 + r] = *(const u32*)(col < RANK ? absorbed + col : rotary + (col - RANK));
        }
    }

    Softmax softmax = begin_softmax(all, tile, warp_row);
    float result[DIM / 8][4] = {};
    for (u32 step = 0; first_token(all, step) < tile.length; step++) {
        const u8* entries = shared + step % 2 * KEYS * STRIDE;
        await_copies<0>();
        __syncthreads();
        u32 next = first_token(all, step + 1);
        if (next < tile.length)
            fetch_entry(shared + (step + 1) % 2 * KEYS * STRIDE, next_entry, next + threadIdx.x / 8 < tile.length);
        next_entry = entry_at(step + 2, next_chosen);
        next_chosen = chosen_at(step + 3);

        float scores[KEYS / 8][4] = {};
        UNROLL
        for (int k = 0; k < SLICE / 16; k++) {
            UNROLL
            for (int n = 0; n < KEYS / 16; n++)
                multiply_by_rows(scores + 2 * n, queries[k], entries + 16 * n * STRIDE + 2 * first_col + 32 * k,
                                 STRIDE);
        }
        UNROLL
        for (int n = 0; n < KEYS / 8; n++)
            shares[(WARP * (KEYS / 8) + n) * 32] = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
        __syncthreads();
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
        weigh_scores(all, softmax, scores, first_token(all, step), all.scale);
        rescale(result, softmax.shrink);
        add_values(result, scores, entries + 2 * (WARP % SLICES * DIM), STRIDE);
    }
    write_slice(args, tile, warp_row, softmax, result);
}
