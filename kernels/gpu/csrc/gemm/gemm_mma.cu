// GEMM and grouped GEMM on tensor cores (mma.sync), with a multistage cp.async pipeline. It is compute-bound. A block
// takes 64 · BANDS rows of weights and 128 tokens through STAGES buffers of 64 columns; a warp takes 64 rows and 64
// tokens. Unless BLOCK_QUANT, weights stay packed there.
#define TENSOR_CORES
#include "gemm/gemm.cuh"
#include "gemm/gemm_tiles.cuh"

constexpr int THREADS = 64 * BANDS;
constexpr int ROWS = 64 * BANDS;
constexpr int BAND_ROWS = GLU ? 32 : 64;
constexpr int RUN = BAND_ROWS / 8;
constexpr int WEIGHT_VECTORS = ROWS * ROW_VECTORS;
constexpr int STAGE_VECTORS = WEIGHT_VECTORS + TOKENS * 8;

// Neighbouring rows are read together, so odd ones are shuffled onto other banks.
// Decoded rows are also written together, eight at a time.
DEVICE u32 weight_slot(u32 row, u32 vector) {
    return row * ROW_VECTORS + (ROW_VECTORS > 4 ? vector ^ row % 2 * 4 ^ (BLOCK_QUANT ? row / 2 % 4 : 0) : vector);
}
DEVICE u32 input_slot(u32 token, u32 vector) {
    return WEIGHT_VECTORS + token * 8 + (vector ^ token % 2 * 5);
}

// Rows are dealt out so that each lane ends up with RUN consecutive results for a token.
DEVICE WeightRow staged_row(const GemmArgs& args, const Work& work, int staged) {
    int band = staged / 64;
    int tile = staged / 16 % 4;
    int lower = staged / 8 % 2;
    int group = staged % 8;
    u32 row = (blockIdx.x * BANDS + band) * BAND_ROWS + group * RUN + (GLU ? tile : 2 * tile + lower);
    return row_of(args, work, GLU && lower, row);
}

DEVICE void multiply_stage(float (&sums)[4][8][4], const uint4* stage, int band, int first_token) {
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
    list_outputs(outputs, work);
    Sources<THREADS, ROWS> sources;
    find_sources(sources, args, work, [&](u32 staged) { return staged_row(args, work, staged); });
    auto fetch = [&](u32 step) {
        fetch_stage(stages + step % STAGES * STAGE_VECTORS, sources, args, work, step, weight_slot, input_slot);
    };
    UNROLL
    for (int step = 0; step < STAGES - 1; step++)
        fetch(step);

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
        if (tokens <= 0)
            continue;
        if (SCALE_BLOCK && step * COLS % SCALE_STEP == 0) {
            advance_scales(scales, ratios, step * COLS, args.cols);
            UNROLL
            for (int m = 0; m < 4; m++)
                rescale(sums[m], ratios);
        }
        multiply_stage(sums, stages + step % STAGES * STAGE_VECTORS, band, first_token);
    }
    emit_tiles(args, work, sums, scales, outputs + first_token, tokens,
               (blockIdx.x * BANDS + band) * BAND_ROWS + LANE / 4 * RUN);
}
