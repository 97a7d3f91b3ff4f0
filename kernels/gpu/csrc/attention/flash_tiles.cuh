// What the FlashAttention kernels share: a block's tile of queries, the online softmax, and the epilogue.
//
// GQA heads are packed: a tile's rows are (token, head) pairs that share a key head, and a warp takes 16 of them. A
// block takes all pages of its sequence, or with PARTIAL or SPLIT a share of them, and split_kv_merge.cu then joins
// what the blocks find. With SPLIT, an entry of the table of sequences is one token. With a GROUP, the pages are made
// up of the groups of that many tokens that the indexer chose.
#include "attention/attention.cuh"
#include "platform/mma_fragments.cuh"

// Vectors of 16 bytes in a head.
constexpr int VECTORS = DIM / 8;

struct QueryTile {
    Sequence sequence;
    u32 kv_head, split;
    // The heads that share a key head, the sequence's rows, and the tile's first.
    u32 group, rows, first_row;
    // The tile sees tokens before `length`, in every `page_step`-th page from `first_page` on.
    u32 length, first_page, page_step;
};

DEVICE QueryTile query_tile(const AttentionArgs& args, u32 tile_rows) {
    QueryTile tile;
    tile.sequence = GROUP ? alone_with_groups(args, blockIdx.z) : args.sequences[blockIdx.z];
    tile.kv_head = PARTIAL ? blockIdx.y % args.kv_heads : blockIdx.y;
    tile.split = PARTIAL ? blockIdx.y / args.kv_heads : SPLIT ? blockIdx.x : 0;
    tile.group = args.heads / args.kv_heads;
    tile.rows = SPLIT ? tile.group : tile.sequence.rows * tile.group;
    // Later rows see more pages, so they start first.
    tile.first_row = SPLIT ? 0 : (gridDim.x - 1 - blockIdx.x) * tile_rows;
    tile.length = tile.sequence.position + (min(tile.rows, tile.first_row + tile_rows) - 1) / tile.group + 1;
    tile.length += seen_ahead(args, tile.sequence, tile.length - 1);
    tile.first_page = first_seen_page(args, tile.sequence.position + tile.first_row / tile.group) + tile.split;
    tile.page_step = SPLIT || PARTIAL ? args.splits : 1;
    return tile;
}

DEVICE bool is_empty(const QueryTile& tile) {
    return tile.first_row >= tile.rows || tile.first_page * PAGE_TOKENS >= tile.length;
}

// Past the sequence's last row, that one repeats.
DEVICE const bf16* query_of(const AttentionArgs& args, const QueryTile& tile, u32 row_in_tile) {
    u32 row = min(tile.first_row + row_in_tile, tile.rows - 1);
    return args.queries +
           head_index(args, tile.sequence.first_row + row / tile.group, tile.kv_head * tile.group + row % tile.group);
}

// The online softmax of a lane's two rows. `largest` is in base 2, and `total` is the lane's share of the sum.
struct Softmax {
    // The last position that each sees, and how many.
    u32 positions[2], seen[2];
    float largest[2], total[2];
    // What the last keys have the results multiplied by.
    float shrink[2];
};

DEVICE Softmax begin_softmax(const AttentionArgs& args, const QueryTile& tile, u32 warp_row) {
    Softmax softmax = {{}, {}, {-1e30f, -1e30f}};
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = min(tile.first_row + warp_row + FRAGMENT_ROW + 8 * r, tile.rows - 1);
        u32 position = tile.sequence.position + row / tile.group;
        u32 ahead = seen_ahead(args, tile.sequence, position);
        softmax.positions[r] = position + ahead;
        softmax.seen[r] = seen_by(args, position) + ahead;
    }
    return softmax;
}

// Masks the scores of the keys from `first_key` on, and turns them into weights. `scale` is positive.
template <int TILES>
DEVICE void weigh_scores(const AttentionArgs& args, Softmax& softmax, float (&scores)[TILES][4], u32 first_key,
                         float scale) {
    UNROLL
    for (int r = 0; r < 2; r++) {
        // A later key wraps round to a great age.
        u32 age = softmax.positions[r] - first_key;
        u32 seen = softmax.seen[r];
        if (age >= seen || age < 8 * TILES - 1) {
            UNROLL
            for (int i = 0; i < 2 * TILES; i++) {
                if (age - FRAGMENT_COLUMN - (i / 2 * 8 + i % 2) >= seen)
                    scores[i / 2][2 * r + i % 2] = NEGATIVE_INFINITY;
            }
        }
    }
    UNROLL
    for (int r = 0; r < 2; r++) {
        float top = NEGATIVE_INFINITY;
        UNROLL
        for (int n = 0; n < TILES; n++)
            top = fmaxf(top, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
        top = fmaxf(softmax.largest[r], row_max(top) * scale);
        softmax.shrink[r] = fast_exp2(softmax.largest[r] - top);
        softmax.largest[r] = top;
        softmax.total[r] *= softmax.shrink[r];
        UNROLL
        for (int i = 0; i < 2 * TILES; i++) {
            float& score = scores[i / 2][2 * r + i % 2];
            score = fast_exp2(fmaf(score, scale, -top));
            softmax.total[r] += score;
        }
    }
}

// The largest score seldom grows in a long row, so this is mostly skipped.
DEVICE void rescale(float (&result)[DIM / 8][4], const float (&factors)[2]) {
    if (!ballot(factors[0] != 1.0f || factors[1] != 1.0f))
        return;
    UNROLL
    for (int i = 0; i < DIM / 2; i++)
        result[i / 4][i % 4] *= factors[i / 2 % 2];
}

// Writes the lane's share of row `r` of its two into a record like those of `partial_of`.
DEVICE void write_record(float* record, const float (&result)[DIM / 8][4], int r, float largest, float total) {
    UNROLL
    for (int n = 0; n < DIM / 8; n++)
        *(float2*)(record + 8 * n + FRAGMENT_COLUMN) = make_float2(result[n][2 * r], result[n][2 * r + 1]);
    if (FRAGMENT_COLUMN == 0) {
        record[DIM] = largest;
        record[DIM + 1] = total;
    }
}

// Normalizes, gates and stores a warp's rows, or with PARTIAL leaves them in its split's records.
DEVICE void write_rows(const AttentionArgs& args, const QueryTile& tile, u32 warp_row, const Softmax& softmax,
                       float (&result)[DIM / 8][4]) {
    float totals[2] = {row_sum(softmax.total[0]), row_sum(softmax.total[1])};
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = tile.first_row + warp_row + FRAGMENT_ROW + 8 * r;
        if (row >= tile.rows)
            break;
        u32 token = tile.sequence.first_row + row / tile.group;
        u32 head = tile.kv_head * tile.group + row % tile.group;
        if (PARTIAL) {
            write_record(partial_of(args, token, head, tile.split), result, r, softmax.largest[r], totals[r]);
            continue;
        }
        if (args.gated) {
            const float* gates = gates_of(args, token, head) + FRAGMENT_COLUMN;
            UNROLL
            for (int i = 0; i < DIM / 4; i++)
                result[i / 2][2 * r + i % 2] *= sigmoid(gates[i / 2 * 8 + i % 2]);
        }
        float factor = __fdividef(1.0f, with_sink(args, head, softmax.largest[r], totals[r]));
        bf16* out = args.out + head_index(args, token, head) + FRAGMENT_COLUMN;
        UNROLL
        for (int n = 0; n < DIM / 8; n++)
            *(u32*)(out + 8 * n) = pack_bf16(result[n][2 * r] * factor, result[n][2 * r + 1] * factor);
    }
}

// scores += a warp's 16 rows of queries · keysᵀ. Both are rows of `stride` bytes in shared memory.
template <int TILES>
DEVICE void score_keys(float (&scores)[TILES][4], const u8* queries, const u8* keys, int stride) {
    UNROLL
    for (int k = 0; k < DIM / 16; k++) {
        Fragment a = load_left(queries + 32 * k, stride);
        UNROLL
        for (int n = 0; n < TILES / 2; n++)
            multiply_by_rows(scores + 2 * n, a, keys + 16 * n * stride + 32 * k, stride);
    }
}

// result += weights · values.
template <int TILES>
DEVICE void add_values(float (&result)[DIM / 8][4], const float (&weights)[TILES][4], const u8* values, int stride) {
    UNROLL
    for (int k = 0; k < TILES / 2; k++) {
        Fragment a = as_left(weights + 2 * k);
        UNROLL
        for (int n = 0; n < DIM / 16; n++)
            multiply_by_columns(result + 2 * n, a, values + 16 * k * stride + 32 * n, stride);
    }
}
