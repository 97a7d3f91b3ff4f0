// FlashAttention on tensor cores over the paged KV cache, for prefill and for split-KV decode (flash decoding). GQA
// heads are packed into the rows of a tile. Its rows are (token, head) pairs that share a key head. Without SPLIT, a
// warp takes 16 rows of a sequence over all pages, or with PARTIAL over a share of them. With SPLIT, an entry is one
// token: blocks share out its pages and warps the keys of a page, and split_kv_merge.cu joins what they find. With a
// GROUP, the pages are made up of the groups of that many tokens that the indexer chose.
#define F16_FRAGMENTS false
#include "attention/attention.cuh"
#include "platform/mma_fragments.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = SPLIT ? 16 : 16 * WARPS;
constexpr int KEYS = SPLIT ? PAGE_TOKENS / WARPS : PAGE_TOKENS;
constexpr int VECTORS = DIM / 8;
constexpr int STRIDE = 2 * DIM + 16;

// Tokens past the end are zeroed: a page's old contents may hold NaN, which a weight of 0 would not hide.
// `source(index)` is where the index-th vector of the page comes from.
template <class Source>
DEVICE void fetch_page(u8* to, Source source, u32 tokens) {
    UNROLL
    for (int index = threadIdx.x, i = 0; i < (PAGE_TOKENS * VECTORS + THREADS - 1) / THREADS; i++, index += THREADS) {
        if (PAGE_TOKENS * VECTORS % THREADS == 0 || index < (int)PAGE_TOKENS * VECTORS)
            copy_async(to + index / VECTORS * STRIDE + index % VECTORS * 16, source(index),
                       (u32)index / VECTORS < tokens);
    }
}

// Joins the warps' results through shared memory into this split's record.
DEVICE void write_partials(const AttentionArgs& args, float* shared, u32 group, const float (&result)[DIM / 8][4],
                           const float (&largest)[2], const float (&total)[2]) {
    constexpr int RECORD = DIM + 2;
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = LANE / 4 + 8 * r;
        if (row >= group)
            break;
        float* record = shared + (WARP * 16 + row) * RECORD;
        UNROLL
        for (int n = 0; n < DIM / 8; n++)
            *(float2*)(record + 8 * n + LANE % 4 * 2) = make_float2(result[n][2 * r], result[n][2 * r + 1]);
        if (LANE % 4 == 0) {
            record[DIM] = largest[r];
            record[DIM + 1] = total[r];
        }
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
    Sequence sequence = GROUP ? alone_with_groups(args, blockIdx.z) : args.sequences[blockIdx.z];
    u32 kv_head = PARTIAL ? blockIdx.y % args.kv_heads : blockIdx.y;
    u32 split = PARTIAL ? blockIdx.y / args.kv_heads : SPLIT ? blockIdx.x : 0;
    u32 group = args.heads / args.kv_heads;
    u32 rows = SPLIT ? group : sequence.rows * group;
    // Later rows see more pages, so they start first.
    u32 first_row = SPLIT ? 0 : (gridDim.x - 1 - blockIdx.x) * ROWS;
    u32 length = sequence.position + (min(rows, first_row + ROWS) - 1) / group + 1;
    u32 page = first_seen_page(args, sequence.position + first_row / group) + split;
    u32 page_step = SPLIT || PARTIAL ? args.splits : 1;
    if (first_row >= rows || page * PAGE_TOKENS >= length)
        return pdl_wait();
    auto fetch = [&](u32 wanted, bool of_values) {
        u32 start = wanted * PAGE_TOKENS;
        if (start < length) {
#if GROUP
            auto source = [&](u32 index) {
                u32 token = min(start + index / VECTORS, length - 1);
                return chosen_token(args, blockIdx.z, token, GROUP, kv_head, of_values) + index % VECTORS * 8;
            };
#else
            auto source = [from = cached(args, sequence, wanted, kv_head, of_values)](int index) {
                return from + 8 * index;
            };
#endif
            fetch_page(of_values ? values : keys, source, length - start);
        }
        commit_copies();
    };
    // Only the pages of this step's tokens are still being written.
    bool early = SPLIT && !GROUP && (page + 1) * PAGE_TOKENS < length - sequence.offset;
    if (early) {
        fetch(page, false);
        fetch(page, true);
    }
    pdl_begin();
    for (u32 index = threadIdx.x; index < ROWS * VECTORS; index += THREADS) {
        u32 row = min(first_row + index / VECTORS, rows - 1);
        copy_async(queries + index / VECTORS * STRIDE + index % VECTORS * 16,
                   args.queries + head_index(args, sequence.first_row + row / group, kv_head * group + row % group) +
                       index % VECTORS * 8);
    }
    if (early) {
        commit_copies();
        commit_copies();
    } else {
        fetch(page, false);
        fetch(page, true);
    }

    u32 warp_row = SPLIT ? 0 : 16 * WARP;
    u32 first_key = SPLIT ? KEYS * WARP : 0;
    u32 positions[2];
    UNROLL
    for (int r = 0; r < 2; r++)
        positions[r] = sequence.position + min(first_row + warp_row + LANE / 4 + 8 * r, rows - 1) / group;
    float result[DIM / 8][4] = {};
    float largest[2] = {-1e30f, -1e30f};
    float total[2] = {};
    for (; page * PAGE_TOKENS < length; page += page_step) {
        await_copies<1>();
        __syncthreads();
        float scores[KEYS / 8][4] = {};
        UNROLL
        for (int k = 0; k < DIM / 16; k++) {
            u32 a[4];
            load_a(a, queries + warp_row * STRIDE + 32 * k, STRIDE);
            UNROLL
            for (int n = 0; n < KEYS / 16; n++)
                multiply_by_rows(scores + 2 * n, a, keys + (first_key + 16 * n) * STRIDE + 32 * k, STRIDE);
        }
        __syncthreads();
        fetch(page + page_step, false);

        UNROLL
        for (int r = 0; r < 2; r++) {
            float top = largest[r];
            // A later key wraps round to a great age.
            u32 age = positions[r] - (page * PAGE_TOKENS + first_key + LANE % 4 * 2);
            u32 seen = seen_by(args, positions[r]);
            UNROLL
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = age - (i / 2 * 8 + i % 2) < seen ? score * args.scale : NEGATIVE_INFINITY;
                top = fmaxf(top, score);
            }
            top = fmaxf(top, shuffle_xor(top, 1));
            top = fmaxf(top, shuffle_xor(top, 2));
            float shrink = exp2f(largest[r] - top);
            largest[r] = top;
            total[r] *= shrink;
            UNROLL
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = exp2f(score - top);
                total[r] += score;
            }
            if (ballot(shrink != 1.0f)) {
                UNROLL
                for (int i = 0; i < DIM / 4; i++)
                    result[i / 2][2 * r + i % 2] *= shrink;
            }
        }

        await_copies<1>();
        __syncthreads();
        UNROLL
        for (int k = 0; k < KEYS / 16; k++) {
            u32 a[4];
            as_a(a, scores + 2 * k);
            UNROLL
            for (int n = 0; n < DIM / 16; n++)
                multiply_by_columns(result + 2 * n, a, values + (first_key + 16 * k) * STRIDE + 32 * n, STRIDE);
        }
        __syncthreads();
        fetch(page + page_step, true);
    }

    UNROLL
    for (int r = 0; r < 2; r++)
        total[r] = warp_sum<4>(total[r]);
    if (SPLIT)
        return write_partials(args, (float*)keys, group, result, largest, total);
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32 row = first_row + warp_row + LANE / 4 + 8 * r;
        if (row >= rows)
            break;
        u32 token = sequence.first_row + row / group;
        u32 head = kv_head * group + row % group;
        if (PARTIAL) {
            float* record = partial_of(args, token, head, split);
            UNROLL
            for (int n = 0; n < DIM / 8; n++)
                *(float2*)(record + 8 * n + LANE % 4 * 2) = make_float2(result[n][2 * r], result[n][2 * r + 1]);
            if (LANE % 4 == 0) {
                record[DIM] = largest[r];
                record[DIM + 1] = total[r];
            }
            continue;
        }
        total[r] = with_sink(args, head, largest[r], total[r]);
        UNROLL
        for (int i = 0; i < DIM / 4; i++)
            result[i / 2][2 * r + i % 2] *=
                __fdividef(output_gate(args, token, head, i / 2 * 8 + LANE % 4 * 2 + i % 2), total[r]);
        UNROLL
        for (int n = 0; n < DIM / 8; n++)
            *(u32*)(args.out + head_index(args, token, head) + 8 * n + LANE % 4 * 2) =
                pack_bf16(result[n][2 * r], result[n][2 * r + 1]);
    }
}
