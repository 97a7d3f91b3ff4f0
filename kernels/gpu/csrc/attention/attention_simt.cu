// Flash decoding with GQA, without matrix cores (SIMT). A block takes one row's HEADS heads that share a key head, so
// that it reads each key and value once. With more than one split, blocks share out the pages, and split_kv_merge.cu
// joins what they find. A launch takes the rows from `first_row` on or, if it has `decode_rows`, those of that many
// entries of the table of sequences.
#include "attention/attention.cuh"

// Four threads score a key. Then a thread takes four dimensions of every SHARES-th value.
constexpr int THREADS = 4 * PAGE_TOKENS;
constexpr int WARPS = THREADS / 32;
constexpr int KEY_VECTORS = (DIM + 31) / 32;
constexpr int QUADS = DIM <= 64 ? 16 : DIM <= 128 ? 32 : DIM <= 256 ? 64 : 128;
constexpr int SHARES = THREADS / QUADS;
constexpr int VALUES = PAGE_TOKENS / SHARES;

struct alignas(16) Block {
    float queries[HEADS][DIM], weights[PAGE_TOKENS][HEADS], parts[SHARES][4 * QUADS];
    float largest[HEADS], totals[HEADS], shrink[HEADS];
};

DEVICE void score_key(Block& block, const Cached* key, bool seen) {
    uint4 held[KEY_VECTORS];
    int first = threadIdx.x % 4 * 8;
    UNROLL
    for (int v = 0; v < KEY_VECTORS; v++)
        held[v] = load_eight(key + min(first + 32 * v, DIM - 8));
    _Pragma("unroll 1")
    for (int head = 0; head < HEADS; head++) {
        float sums[2] = {};
        UNROLL
        for (int v = 0; v < KEY_VECTORS; v++) {
            if (DIM % 32 && first + 32 * v >= DIM)
                break;
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float* query = block.queries[head] + first + 32 * v + 2 * i;
                sums[0] = fmaf(query[0], low_value(word(held[v], i)), sums[0]);
                sums[1] = fmaf(query[1], high_value(word(held[v], i)), sums[1]);
            }
        }
        float score = warp_sum<4>(sums[0] + sums[1]);
        if (first == 0)
            block.weights[threadIdx.x / 4][head] = seen ? score : NEGATIVE_INFINITY;
    }
}

// A warp turns one head's scores into weights.
DEVICE void weigh(Block& block, int head) {
    float top = block.largest[head];
    float total = 0;
    UNROLL
    for (int i = 0; i < PAGE_TOKENS; i += 32)
        top = fmaxf(top, block.weights[i + LANE][head]);
    top = warp_max(top);
    UNROLL
    for (int i = 0; i < PAGE_TOKENS; i += 32)
        total += block.weights[i + LANE][head] = exp2f(block.weights[i + LANE][head] - top);
    total = warp_sum(total);
    if (LANE)
        return;
    block.shrink[head] = exp2f(block.largest[head] - top);
    block.totals[head] = block.totals[head] * block.shrink[head] + total;
    block.largest[head] = top;
}

KERNEL(attention_simt, THREADS, 1, AttentionArgs) {
    __shared__ Block block;
    u32 index = blockIdx.x;
    u32 kv_head = blockIdx.y;
    u32 split = blockIdx.z;
    u32 own = args.decode_rows ? args.sequences[index].first_row : args.first_row + index;
    u32 first_head = kv_head * HEADS;
    Row row = args.rows[own];
    Sequence sequence = args.sequences[args.decode_rows ? index : row.sequence];
    u32 position = GROUP ? alone_with_groups(args, index).position : row.position;
    u32 page = first_seen_page(args, position) + split;
    u32 ahead = seen_ahead(args, sequence, position);
    u32 seen = seen_by(args, position) + ahead;
    position += ahead;
    if (page * PAGE_TOKENS > position)
        return;
    // Tokens past the end repeat the last: a page's old contents may hold NaN, which a weight of 0 would not hide.
    auto token_at = [&](u32 token, bool values) -> const Cached* {
        token = min(token, position - page * PAGE_TOKENS);
        if (GROUP)
            return chosen_token(args, index, page * PAGE_TOKENS + token, GROUP + !GROUP, kv_head, values);
        return cached(args, sequence, page, kv_head, values) + token * DIM;
    };
    for (u32 i = threadIdx.x; i < HEADS * DIM; i += THREADS)
        block.queries[i / DIM][i % DIM] = bf16_value(args.queries[head_index(args, own, first_head) + i]) * args.scale;
    if (threadIdx.x < HEADS) {
        block.largest[threadIdx.x] = -1e30f;
        block.totals[threadIdx.x] = 0;
    }

    u32 share = threadIdx.x / QUADS;
    u32 quad = threadIdx.x % QUADS;
    float results[HEADS][4] = {};
    for (; page * PAGE_TOKENS <= position; page += args.splits) {
        uint2 values[VALUES];
        auto load_values = [&] {
            UNROLL
            for (int i = 0; i < VALUES; i++)
                values[i] = load_four(token_at(share + i * SHARES, true) + min(4 * quad, DIM - 4u));
        };
        // A wide head's keys and values do not fit in registers together.
        if (DIM <= 256)
            load_values();
        __syncthreads();
        // A later key wraps round to a great age.
        score_key(block, token_at(threadIdx.x / 4, false), position - (page * PAGE_TOKENS + threadIdx.x / 4) < seen);
        __syncthreads();
        if (DIM > 256)
            load_values();
        for (int head = WARP; head < HEADS; head += WARPS)
            weigh(block, head);
        __syncthreads();
        UNROLL
        for (int i = 0; i < 4 * HEADS; i++)
            results[i / 4][i % 4] *= block.shrink[i / 4];
        UNROLL
        for (int i = 0; i < VALUES; i++) {
            float value[4] = {low_value(values[i].x), high_value(values[i].x), low_value(values[i].y),
                              high_value(values[i].y)};
            UNROLL
            for (int j = 0; j < 4 * HEADS; j++)
                results[j / 4][j % 4] =
                    fmaf(block.weights[share + i * SHARES][j / 4], value[j % 4], results[j / 4][j % 4]);
        }
    }

    UNROLL
    for (int h = 0; h < HEADS; h++) {
        __syncthreads();
        UNROLL
        for (int i = 0; i < 4; i++)
            block.parts[share][4 * quad + i] = results[h][i];
        __syncthreads();
        u32 head = first_head + h;
        for (u32 dim = threadIdx.x; dim < DIM; dim += THREADS) {
            float sum = 0;
            UNROLL
            for (int i = 0; i < SHARES; i++)
                sum += block.parts[i][dim];
            if (args.splits > 1) {
                float* record = partial_of(args, index, head, split);
                record[dim] = sum;
                if (dim == 0) {
                    record[DIM] = block.largest[h];
                    record[DIM + 1] = block.totals[h];
                }
            } else {
                float total = with_sink(args, head, block.largest[h], block.totals[h]);
                args.out[head_index(args, own, head) + dim] = to_bf16(sum / total * output_gate(args, own, head, dim));
            }
        }
    }
}
