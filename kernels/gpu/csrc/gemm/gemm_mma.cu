// GEMM and grouped GEMM on tensor cores (mma.sync), with a multistage cp.async pipeline. It is compute-bound. A block
// takes 64 · BANDS rows of weights and 128 tokens through STAGES buffers of 64 columns; a warp takes 64 rows and 64
// tokens. Unless BLOCK_QUANT, weights stay packed there.
#define TENSOR_CORES
#include "gemm/gemm.cuh"
#include "gemm/gemm_tiles.cuh"

constexpr int TOKENS = 128;
constexpr int COLS = 64;
constexpr int ROW_VECTORS = COLS / VECTOR_COLS;
constexpr int THREADS = 64 * BANDS;
constexpr int ROWS = 64 * BANDS;
constexpr int BAND_ROWS = GLU ? 32 : 64;
constexpr int RUN = BAND_ROWS / 8;
constexpr int WEIGHT_VECTORS = ROWS * ROW_VECTORS;
constexpr int STAGE_VECTORS = WEIGHT_VECTORS + TOKENS * 8;

// Weights that lie in the stage as bf16 are read by ldmatrix, eight rows at a time. Others are read two rows at a time.
// Either way, a swizzle puts the rows that are read together on different banks.
constexpr bool IS_BF16 = WEIGHT_BYTES == 2 && TERMS == 1;

DEVICE u32 weight_slot(u32 row, u32 vector) {
    return row * ROW_VECTORS + (IS_BF16 ? vector ^ row % 8 : ROW_VECTORS > 4 ? vector ^ row % 2 * 4 : vector);
}
DEVICE u32 input_slot(u32 token, u32 vector) {
    return WEIGHT_VECTORS + token * 8 + (vector ^ (IS_BF16 ? token % 8 : token % 2 * 5));
}

// Rows are dealt out so that each lane ends up with RUN consecutive results for a token.
DEVICE bool is_second(u32 staged) {
    return GLU && staged / 8 % 2;
}
DEVICE u32 result_row(u32 staged) {
    int band = staged / 64;
    int tile = staged / 16 % 4;
    int lower = staged / 8 % 2;
    int group = staged % 8;
    return (blockIdx.x * BANDS + band) * BAND_ROWS + group * RUN + (GLU ? tile : 2 * tile + lower);
}
DEVICE WeightRow staged_row(const GemmArgs& args, const Work& work, u32 staged) {
    return row_of(args, work, is_second(staged), result_row(staged));
}

// Where each of a thread's copies of 16 bytes starts, counted in vectors, which take half the registers of pointers.
struct Sources {
    static constexpr int WEIGHT_COPIES = ROWS * ROW_VECTORS / THREADS;
    static constexpr int INPUT_COPIES = TOKENS * 8 / THREADS;
    u32 weights[WEIGHT_COPIES], inputs[INPUT_COPIES];
    // With BLOCK_QUANT, each thread decodes one staged row instead of copying weights.
    WeightRow row;
};

DEVICE void find_sources(Sources& sources, const GemmArgs& args, const Work& work) {
    sources.row = staged_row(args, work, threadIdx.x);
    UNROLL
    for (int i = 0; i < sources.WEIGHT_COPIES; i++) {
        u32 index = threadIdx.x + i * THREADS;
        sources.weights[i] = row_vector(args, result_row(index / ROW_VECTORS)) + index % ROW_VECTORS;
    }
    UNROLL
    for (int i = 0; i < sources.INPUT_COPIES; i++) {
        u32 index = threadIdx.x + i * THREADS;
        sources.inputs[i] =
            (input_of(args, output_row(work, min(index / 8, work.count - 1))) - args.input) / 8 + index % 8;
    }
}

// Starts the copies of one step's 64 columns.
DEVICE void fetch_stage(uint4* stage, const Sources& sources, const GemmArgs& args, const Work& work, u32 step) {
    if (step * COLS < args.cols) {
        const uint4* inputs = (const uint4*)args.input + step * 8;
#if !BLOCK_QUANT
        UNROLL
        for (int i = 0; i < sources.WEIGHT_COPIES; i++) {
            u32 row = threadIdx.x / ROW_VECTORS + i * (THREADS / ROW_VECTORS);
            bool second = is_second(threadIdx.x / ROW_VECTORS + i * (THREADS / ROW_VECTORS) % 16);
            copy_async(stage + weight_slot(row, threadIdx.x % ROW_VECTORS),
                       matrix_vectors(args, work, second) + step * ROW_VECTORS + sources.weights[i]);
        }
#endif
        UNROLL
        for (int i = 0; i < sources.INPUT_COPIES; i++) {
            u32 token = threadIdx.x / 8 + i * (THREADS / 8);
            if (token < work.count)
                copy_async(stage + input_slot(token, threadIdx.x % 8), inputs + sources.inputs[i]);
        }
    }
    commit_copies();
}

// With BLOCK_QUANT, decodes one step's columns of the thread's row into the stage.
DEVICE void decode_stage(uint4* stage, const WeightRow& row, const GemmArgs& args, u32 step) {
#if BLOCK_QUANT
    if (step * COLS >= args.cols)
        return;
    bool second = is_second(threadIdx.x);
    assume_global(row.bytes);
    prefetch(row.bytes + row_bytes(second, min(step * COLS + 256, args.cols - COLS)));
    u32 pairs[32];
    packed_weights(second, row, step, args.cols, pairs);
    UNROLL
    for (int i = 0; i < 8; i++)
        stage[weight_slot(threadIdx.x, i)] =
            make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
#endif
}

DEVICE void multiply_bf16(float (&sums)[4][8][4], const uint4* stage, int band, int first_token) {
    UNROLL
    for (int k = 0; k < COLS / 16; k++) {
        u32 weights[4][4];
        UNROLL
        for (int m = 0; m < 4; m++)
            load_matrices(weights[m], stage + weight_slot(band * 64 + LANE % 16, 2 * k + LANE / 16) + 16 * m * 8);
        UNROLL
        for (int n = 0; n < 8; n += 2) {
            u32 x[4];
            load_matrices(x,
                          stage + input_slot(first_token + LANE % 8 + LANE / 16 * 8, 2 * k + LANE / 8 % 2) + 8 * n * 8);
            UNROLL
            for (int i = 0; i < 8; i++)
                mma(sums[i % 4][n + i / 4], weights[i % 4], x[i / 4 * 2], x[i / 4 * 2 + 1]);
        }
    }
}

DEVICE void multiply_packed(float (&sums)[4][8][4], const uint4* stage, int band, int first_token) {
    constexpr int HELD = STEPS == 1 ? 1 : 2;
    int group = LANE / 4;
    UNROLL
    for (int quad = 0; quad < ROW_VECTORS; quad += 4) {
        int vector = quad + LANE % 4;
        uint4 raw[4][2];
        UNROLL
        for (int i = 0; i < 8; i++)
            raw[i / 2][i % 2] = stage[weight_slot(band * 64 + 8 * i + group, vector)];
        UNROLL
        for (int step = 0; step < STEPS; step += HELD) {
            int col = vector * VECTOR_COLS + 4 * step;
            uint4 x[8];
            UNROLL
            for (int n = 0; n < 8; n++) {
                const uint4* from = stage + input_slot(first_token + 8 * n + group, col / 8);
                if (HELD == 2)
                    x[n] = *from;
                else {
                    x[n].x = ((const u32*)from)[col % 8 / 2];
                    x[n].y = ((const u32*)from)[col % 8 / 2 + 1];
                }
            }
            UNROLL
            for (int held = 0; held < HELD; held++) {
                UNROLL
                for (int m = 0; m < 4; m++) {
                    u32 fragments[TERMS][4];
                    weight_fragments(raw[m][0], raw[m][1], step + held, fragments);
                    UNROLL
                    for (int term = 0; term < TERMS; term++) {
                        UNROLL
                        for (int n = 0; n < 8; n++)
                            mma(sums[m][n], fragments[term], word(x[n], 2 * held), word(x[n], 2 * held + 1));
                    }
                }
            }
        }
    }
}

KERNEL(gemm_mma, THREADS, 1, GemmArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ u32 outputs[TOKENS];
    uint4* stages = (uint4*)shared;
    pdl_begin();
    Work work = find_work(args, TOKENS);
    if (threadIdx.x < TOKENS)
        outputs[threadIdx.x] = output_row(work, min(threadIdx.x, work.count - 1));
    Sources sources;
    find_sources(sources, args, work);
    auto fetch = [&](u32 step) { fetch_stage(stages + step % STAGES * STAGE_VECTORS, sources, args, work, step); };
    auto decode = [&](u32 step) { decode_stage(stages + step % STAGES * STAGE_VECTORS, sources.row, args, step); };
    UNROLL
    for (int step = 0; step < STAGES - 1; step++) {
        fetch(step);
        decode(step);
    }

    int band = WARP % BANDS;
    int first_token = WARP / BANDS * 64;
    int tokens = (int)work.count - first_token;
    Scales scales = first_scales(staged_row(args, work, band * 64), staged_row(args, work, band * 64 + 8));
    float sums[4][8][4] = {};
    float ratios[2];
    for (u32 step = 0; step * COLS < args.cols; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        // Half of the warps decode before they multiply and half after, so that the tensor cores always have work.
        bool decodes_first = first_token;
        if (decodes_first)
            decode(step + STAGES - 1);
        if (tokens > 0) {
            if (SCALE_BLOCK && step * COLS % SCALE_STEP == 0) {
                advance_scales(scales, ratios, step * COLS, args.cols);
                UNROLL
                for (int m = 0; m < 4; m++)
                    rescale<8>(sums[m], ratios);
            }
            const uint4* stage = stages + step % STAGES * STAGE_VECTORS;
            if constexpr (IS_BF16)
                multiply_bf16(sums, stage, band, first_token);
            else
                multiply_packed(sums, stage, band, first_token);
        }
        if (!decodes_first)
            decode(step + STAGES - 1);
    }
    emit_tiles(args, work, sums, scales, outputs + first_token, tokens,
               (blockIdx.x * BANDS + band) * BAND_ROWS + LANE / 4 * RUN);
}
