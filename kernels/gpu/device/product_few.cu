// A matrix product for few tokens, bound by reading the weights. A block takes 16 rows of them straight from memory
// into tensor-core fragments, and its warps share out the columns. A token's arithmetic depends only on the number
// of warps, not on TILES or on the other tokens.
#define TENSOR_CORES
#include "product.cuh"

constexpr int ROWS = GLU ? 8 : 16, VECTORS = 4, SPAN = VECTORS * 4 * VECTOR_COLS;

// A lane's share of SPAN columns of two rows. Each two vectors lie in one block of scales.
struct Span {
    uint4 raw[VECTORS][2];
    float scales[VECTORS / 2][2];
};

// Where a lane's v-th vector starts. Past the end of the row it repeats the last one, to be zeroed: a branch here would
// keep the loads from being issued together.
DEVICE u32 column_of(u32 start, int v, u32 cols) {
    return min(start + v * 4 * VECTOR_COLS, cols - 4 * VECTOR_COLS) + LANE % 4 * VECTOR_COLS;
}

DEVICE void load_span(Span& span, const WeightRow (&rows)[2], u32 start, u32 cols) {
    UNROLL for (int v = 0; v < VECTORS; v++)
        UNROLL for (int r = 0; r < 2; r++) {
            span.raw[v][r] = load_streaming(rows[r].bytes + column_of(start, v, cols) * WEIGHT_BYTES);
            if (v % 2 == 0) span.scales[v / 2][r] = scale_at(rows[r], column_of(start, v, cols));
        }
}

DEVICE void load_input(u32 (&x)[2 * STEPS], const bf16* from) {
    if (STEPS == 1) {
        uint2 pair = *(const uint2*)from;
        x[0] = pair.x, x[1] = pair.y;
    }
    UNROLL for (int i = 0; i < STEPS / 2; i++) {
        uint4 quad = ((const uint4*)from)[i];
        UNROLL for (int j = 0; j < 4; j++) x[(4 * i + j) % (2 * STEPS)] = word(quad, j);
    }
}

DEVICE void multiply_span(float (&sums)[TILES][4], const Span& span, const bf16* const (&inputs)[TILES], u32 start, u32 cols) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        u32 x[TILES][2 * STEPS];
        UNROLL for (int tile = 0; tile < TILES; tile++) load_input(x[tile], inputs[tile] + column_of(start, v, cols));
        float part[TILES][4] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            u32 fragments[TERMS][4];
            weight_fragments(span.raw[v][0], span.raw[v][1], step, fragments);
            UNROLL for (int tile = 0; tile < TILES; tile++)
                UNROLL for (int term = 0; term < TERMS; term++)
                    mma(part[tile], fragments[term], x[tile][2 * step], x[tile][2 * step + 1]);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            float scale = start + v * 4 * VECTOR_COLS < cols ? span.scales[v / 2][r] : 0.0f;
            UNROLL for (int i = 0; i < 2 * TILES; i++)
                sums[i / 2][2 * r + i % 2] = fmaf(part[i / 2][2 * r + i % 2], scale, sums[i / 2][2 * r + i % 2]);
        }
    }
}

KERNEL(512, 1, ProductArgs) {
    DYNAMIC_SHARED(shared);
    float4* partial = (float4*)shared;
    before_list(args);
    Work work = find_work(args, 8 * TILES);
    if (!work.count) return await_previous();
    pull_rows(args, work, blockIdx.x * ROWS, ROWS);

    u32 warps = blockDim.x / 32, row = blockIdx.x * ROWS + LANE / 4;
    WeightRow rows[2] = {row_of(args, work, false, row), row_of(args, work, GLU, GLU ? row : row + 8)};
    for (u32 base = 0; base < work.count; base += 8 * TILES) {
        Span span;
        u32 start = WARP * SPAN;
        load_span(span, rows, start, args.cols);
        // Lanes past the last token repeat it, and their results are dropped.
        const bf16* inputs[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++)
            inputs[tile] = input_of(args, output_row(work, min(base + 8 * tile + LANE / 4, work.count - 1)));
        if (base == 0) before_input(args);

        float sums[TILES][4] = {};
        while (true) {
            multiply_span(sums, span, inputs, start, args.cols);
            start += warps * SPAN;
            if (start >= args.cols) break;
            load_span(span, rows, start, args.cols);
        }

        if (base) __syncthreads();
        UNROLL for (int tile = 0; tile < TILES; tile++)
            partial[(WARP * TILES + tile) * 32 + LANE] = make_float4(sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]);
        __syncthreads();
        for (u32 tile = WARP; tile < TILES; tile += warps) {
            u32 token = base + 8 * tile + LANE % 4 * 2;
            if (token >= work.count) continue;
            float total[4] = {};
            for (u32 warp = 0; warp < warps; warp++) {
                float4 part = partial[(warp * TILES + tile) * 32 + LANE];
                total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
            }
            UNROLL for (int i = 0; i < 2; i++) {
                if (token + i >= work.count) break;
                u32 out = output_row(work, token + i);
                emit(args, out, row, GLU ? silu(total[i]) * total[2 + i] : total[i]);
                if (!GLU) emit(args, out, row + 8, total[2 + i]);
            }
        }
    }
    before_exit(args);
}
