// GEMM and grouped GEMM on AMD's matrix cores (WMMA or MFMA). A block takes 128 tokens and 128 rows of weights, 64
// columns at a time: each thread brings half a row of both into shared memory as bf16, and loads the next while those
// multiply. A wave takes 64 rows, with GLU 32 of each matrix, and as many tokens as it has lanes.
#include "gemm/gemm.cuh"
#include "gemm/block_scales.cuh"
#include "gemm/weight_loads_amd.cuh"
#include "platform/matrix_cores_amd.cuh"

// The padding spreads a tile's rows over the banks.
constexpr int THREADS = 256;
constexpr int SIDE = 128;
constexpr int COLS = 64;
constexpr int STRIDE = COLS + 8;
constexpr int RUNS = 32 / RUN;
constexpr int TOKEN_TILES = WAVE_SIZE / 16;

// With GLU, tiles of the two matrices alternate.
DEVICE bool is_second(int staged) {
    return GLU && staged / 16 % 2;
}
DEVICE u32 row_at(int staged) {
    return GLU ? blockIdx.x * SIDE / 2 + staged / 32 * 16 + staged % 16 : blockIdx.x * SIDE + staged;
}

// FP8 and bf16 fit bf16 as they are, so their scales wait for the sums. Other weights are rounded.
DEVICE u32 to_bf16_pair(float low, float high) {
    constexpr bool EXACT = !BLOCK_QUANT && TERMS == 1;
    return EXACT ? __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632) : pack_bf16(low, high);
}

DEVICE void pack_runs(Words (&packed)[4], const Run (&held)[RUNS]) {
    UNROLL
    for (int r = 0; r < RUNS; r++) {
        float values[RUN];
        unpack(held[r], values);
        UNROLL
        for (int i = 0, pair = r * RUN / 2; i < RUN; i += 2, pair++)
            packed[pair / 4][pair % 4] = to_bf16_pair(values[i], values[i + 1]);
    }
}

KERNEL(gemm_amd, THREADS, 1, GemmArgs) {
    struct alignas(16) Stage {
        bf16 weights[SIDE][STRIDE], inputs[SIDE][STRIDE];
    };
    __shared__ Stage stage;
    __shared__ u32 outputs[SIDE];
    Work work = find_work(args, SIDE);
    u32 staged = threadIdx.x / 2;
    u32 half = threadIdx.x % 2 * 32;
    u32 output = output_row(work, min(staged, work.count - 1));
    outputs[staged] = output;
    const bf16* input = input_of(args, output);
    WeightRow source = row_of(args, work, is_second(staged), row_at(staged));
    Run held[RUNS];
    Words x[4], packed[4];
    auto fetch = [&](u32 col) {
        UNROLL
        for (int r = 0; r < RUNS; r++)
            load_run(held[r], is_second(staged), source, (col + half) / RUN + r, args.cols);
        UNROLL
        for (int i = 0; i < 4; i++)
            x[i] = ((const Words*)(input + col + half))[i];
        // Runs wait for their turn in whichever form is smaller.
        if (BLOCK_QUANT)
            pack_runs(packed, held);
    };
    fetch(0);

    int band = WAVE % 2 * 64;
    int first_token = WAVE / 2 * WAVE_SIZE;
    int tokens = (int)work.count - first_token;
    // A block's rows of one matrix lie in one band of scales.
    Scales scales = first_scales(row_of(args, work, false, row_at(0)), row_of(args, work, GLU, row_at(0)));
    Tile sums[TOKEN_TILES][4] = {};
    for (u32 col = 0; col < args.cols; col += COLS) {
        __syncthreads();
        if (!BLOCK_QUANT)
            pack_runs(packed, held);
        UNROLL
        for (int i = 0; i < 4; i++)
            ((Words*)&stage.weights[staged][half])[i] = packed[i];
        UNROLL
        for (int i = 0; i < 4; i++)
            ((Words*)&stage.inputs[staged][half])[i] = x[i];
        __syncthreads();
        if (col + COLS < args.cols)
            fetch(col + COLS);
        if (tokens <= 0)
            continue;
        if (SCALE_BLOCK && col % SCALE_STEP == 0) {
            float ratios[2];
            advance_scales(scales, ratios, col, args.cols);
            UNROLL
            for (int i = 0; i < 4 * TOKEN_TILES; i++)
                sums[i / 4][i % 4] *= ratios[i % 2];
        }
        UNROLL
        for (int k = 0; k < COLS; k += 16) {
            Fragment weights[4];
            UNROLL
            for (int n = 0; n < 4; n++)
                weights[n] = load_fragment(&stage.weights[band + 16 * n][k], STRIDE);
            UNROLL
            for (int m = 0; m < TOKEN_TILES; m++) {
                if (WAVE_SIZE == 64 && 16 * m >= tokens)
                    break;
                Fragment inputs = load_fragment(&stage.inputs[first_token + 16 * m][k], STRIDE);
                UNROLL
                for (int n = 0; n < 4; n++)
                    multiply(sums[m][n], inputs, weights[n]);
            }
            keep_order();
        }
    }

    // Neighbouring lanes have neighbouring rows of weights, and so store side by side.
    UNROLL
    for (int n = 0; n < 4; n += 2) {
        u32 rows[2];
        Affine affines[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            rows[r] = row_at(band + 16 * (n + r) + TILE_COLUMN);
            affines[r] = affine_of(args, work, GLU && r, rows[r]);
            affines[r].scale *= scales.current[r] * RUN_FACTOR;
        }
        UNROLL
        for (int i = 0; i < TOKEN_TILES * RESULTS; i++) {
            int m = i / RESULTS;
            int token = 16 * m + tile_row(i % RESULTS);
            if (token >= tokens)
                continue;
            float upper = affines[0](sums[m][n][i % RESULTS]);
            float lower = affines[1](sums[m][n + 1][i % RESULTS]);
            emit(args, outputs[first_token + token], rows[0], GLU ? activate(args, upper, lower) : upper);
            if (!GLU)
                emit(args, outputs[first_token + token], rows[1], lower);
        }
    }
}
