// GEMM and grouped GEMM for cards without cp.async, staged through registers. A block takes 128 tokens and 128 rows of
// weights, 64 columns at a time: each thread brings half a row of both into shared memory as 16-bit floats, and loads
// the next while those multiply. A wave takes 64 rows, with GLU 32 of each matrix, and as many tokens as it has lanes.
//
// CORES says what multiplies. Its header defines, for tiles of 16 rows by 16 tokens:
//   load_weights, load_inputs, multiply_tile     DEPTH columns of a tile; `stride` is in values
//   tile_row(r), tile_token(t)                   a lane's ROWS_HELD rows and TOKENS_HELD tokens
//   result_index(r, t)                           their place in a Tile
#define RDNA3 0
#define RDNA4 1
#define CDNA 2
#define FMA 3
#define F16_CORES 4
#include "gemm/gemm.cuh"
#include "gemm/block_scales.cuh"
#include "gemm/weight_runs.cuh"
#if CORES == FMA
#include "platform/matrix_cores_fma.cuh"
#elif CORES == F16_CORES
#include "platform/f16_scaling.cuh"
#include "platform/matrix_cores_f16.cuh"
#else
#include "platform/matrix_cores_amd.cuh"
#endif

// The padding spreads a tile's rows over the banks.
constexpr int THREADS = 256;
constexpr int SIDE = 128;
constexpr int COLS = 64;
constexpr int STRIDE = COLS + 8;
constexpr int RUNS = 32 / RUN;
constexpr int TOKEN_TILES = WAVE_SIZE / 16;
constexpr int RESULTS = ROWS_HELD * TOKENS_HELD;
// Unrolled whole, FMA tiles would outgrow the instruction cache.
constexpr int UNROLLED_STEPS = CORES == FMA ? 2 : COLS / DEPTH;

struct alignas(16) Stage {
    bf16 weights[SIDE][STRIDE], inputs[SIDE][STRIDE];
};
typedef Tile Sums[TOKEN_TILES][4];

// With GLU, tiles of the two matrices alternate.
DEVICE bool is_second(int staged) {
    return GLU && staged / 16 % 2;
}
DEVICE u32 row_at(int staged) {
    return GLU ? blockIdx.x * SIDE / 2 + staged / 32 * 16 + staged % 16 : blockIdx.x * SIDE + staged;
}

// FP8 and bf16 fit as they are, so their scales wait for the sums. Other weights are rounded.
DEVICE u32 pack_weights(float low, float high) {
#if CORES == F16_CORES
    return pack_f16(low, high);
#else
    constexpr bool EXACT = !BLOCK_QUANT && TERMS == 1;
    return EXACT ? __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632) : pack_bf16(low, high);
#endif
}

DEVICE void pack_runs(Words (&packed)[4], const Run (&held)[RUNS]) {
    UNROLL
    for (int r = 0; r < RUNS; r++) {
        float values[RUN];
        unpack(held[r], values);
        UNROLL
        for (int i = 0, pair = r * RUN / 2; i < RUN; i += 2, pair++)
            packed[pair / 4][pair % 4] = pack_weights(values[i], values[i + 1]);
    }
}

// Multiplies each sum by its token's factor.
DEVICE void scale_tokens(Sums& sums, const float* factors) {
    UNROLL
    for (int i = 0; i < TOKEN_TILES * TOKENS_HELD; i++) {
        float factor = factors[i / TOKENS_HELD * 16 + tile_token(i % TOKENS_HELD)];
        UNROLL
        for (int j = 0; j < 4 * ROWS_HELD; j++)
            sums[i / TOKENS_HELD][j % 4][result_index(j / 4, i % TOKENS_HELD)] *= factor;
    }
}

DEVICE void multiply_stage(Sums& sums, const Stage& stage, int band, int first_token, int tokens) {
    _Pragma("unroll UNROLLED_STEPS")
    for (int k = 0; k < COLS; k += DEPTH) {
        WeightFragment weights[4];
        UNROLL
        for (int n = 0; n < 4; n++)
            weights[n] = load_weights(&stage.weights[band + 16 * n][k], STRIDE);
        UNROLL
        for (int m = 0; m < TOKEN_TILES; m++) {
            if (WAVE_SIZE == 64 && 16 * m >= tokens)
                break;
            auto inputs = load_inputs(&stage.inputs[first_token + 16 * m][k], STRIDE);
            UNROLL
            for (int n = 0; n < 4; n++)
                multiply_tile(sums[m][n], inputs, weights[n]);
        }
        keep_order();
    }
}

// Neighbouring lanes have neighbouring rows of weights, and so store side by side.
DEVICE void emit_sums(const GemmArgs& args, const Work& work, const Sums& sums, const Scales& scales, int band,
                      const u32* outputs, int tokens) {
    UNROLL
    for (int pass = 0; pass < 2 * ROWS_HELD; pass++) {
        int n = pass / ROWS_HELD * 2;
        int held = pass % ROWS_HELD;
        u32 rows[2];
        Affine affines[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            rows[r] = row_at(band + 16 * (n + r) + tile_row(held));
            affines[r] = affine_of(args, work, GLU && r, rows[r]);
            affines[r].scale *= scales.current[r] * RUN_FACTOR;
        }
        UNROLL
        for (int i = 0; i < TOKEN_TILES * TOKENS_HELD; i++) {
            int m = i / TOKENS_HELD;
            int token = 16 * m + tile_token(i % TOKENS_HELD);
            if (token >= tokens)
                continue;
            float upper = affines[0](sums[m][n][result_index(held, i % TOKENS_HELD)]);
            float lower = affines[1](sums[m][n + 1][result_index(held, i % TOKENS_HELD)]);
            emit(args, outputs[token], rows[0], GLU ? activate(args, upper, lower) : upper);
            if (!GLU)
                emit(args, outputs[token], rows[1], lower);
        }
    }
}

KERNEL(gemm_staged, THREADS, 1, GemmArgs) {
    __shared__ Stage stage;
    __shared__ u32 outputs[SIDE];
    // In f16, a token's inputs and sums are in a unit that grows with the largest input so far. `ratios` bring the sums
    // from the last step's unit into this one's.
    __shared__ float units[SIDE], ratios[SIDE];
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
    Sums sums = {};
    for (u32 col = 0; col < args.cols; col += COLS) {
        __syncthreads();
        bool has_grown = false;
#if CORES == F16_CORES
        if (16 * WARP < work.count) {
            float last = col ? units[staged] : MIN_UNIT;
            float top = 0;
            UNROLL
            for (int i = 0; i < 4; i++)
                top = largest_of(top, x[i]);
            __syncwarp();
            float unit = unit_for(fmaxf(top, shuffle_xor(top, 1)), last);
            UNROLL
            for (int i = 0; i < 4; i++)
                x[i] = to_f16(x[i], unit);
            has_grown = col && unit != last;
            units[staged] = unit;
            ratios[staged] = last * reciprocal_unit(unit);
        }
#endif
        if (!BLOCK_QUANT)
            pack_runs(packed, held);
        UNROLL
        for (int i = 0; i < 4; i++)
            ((Words*)&stage.weights[staged][half])[i] = packed[i];
        UNROLL
        for (int i = 0; i < 4; i++)
            ((Words*)&stage.inputs[staged][half])[i] = x[i];
        if (CORES != F16_CORES)
            __syncthreads();
        else if (__syncthreads_count(has_grown))
            scale_tokens(sums, ratios + first_token);
        if (col + COLS < args.cols)
            fetch(col + COLS);
        if (tokens <= 0)
            continue;
        if (SCALE_BLOCK && col % SCALE_STEP == 0) {
            float factors[2];
            advance_scales(scales, factors, col, args.cols);
            UNROLL
            for (int i = 0; i < 4 * TOKEN_TILES * RESULTS; i++)
                sums[i / RESULTS / 4][i / RESULTS % 4][i % RESULTS] *= factors[i / RESULTS % 2];
        }
        multiply_stage(sums, stage, band, first_token, tokens);
    }
    if (CORES == F16_CORES)
        scale_tokens(sums, units + first_token);
    emit_sums(args, work, sums, scales, band, outputs + first_token, tokens);
}
