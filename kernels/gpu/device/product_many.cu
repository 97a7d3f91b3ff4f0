// A matrix product for many tokens, bound by the tensor cores. A block takes 64 · BANDS rows of weights and 128 tokens
// through STAGES buffers of 64 columns; a warp takes 64 rows and 64 tokens. Weights stay packed in shared memory.
#define TENSOR_CORES
#include "product.cuh"
#include "product_tiles.cuh"

constexpr int THREADS = 64 * BANDS, TOKENS = 128, COLS = 64, BAND_ROWS = GLU ? 32 : 64, RUN = BAND_ROWS / 8;
constexpr int ROW_VECTORS = COLS / VECTOR_COLS, WEIGHT_VECTORS = 64 * BANDS * ROW_VECTORS;
constexpr int STAGE_VECTORS = WEIGHT_VECTORS + TOKENS * 8;
constexpr int WEIGHT_COPIES = WEIGHT_VECTORS / THREADS, INPUT_COPIES = TOKENS * 8 / THREADS;

// Neighbouring rows are read together, so odd ones are shuffled onto other banks.
DEVICE int weight_slot(int row, int vector) { return row * ROW_VECTORS + (ROW_VECTORS > 4 ? vector ^ row % 2 * 4 : vector); }
DEVICE int input_slot(int token, int vector) { return WEIGHT_VECTORS + token * 8 + (vector ^ token % 2 * 5); }

// Rows are dealt out so that each lane ends up with RUN consecutive results for a token.
DEVICE WeightRow staged_row(const ProductArgs& args, const Work& work, int staged) {
    int band = staged / 64, tile = staged / 16 % 4, lower = staged / 8 % 2, group = staged % 8;
    u32 row = (blockIdx.x * BANDS + band) * BAND_ROWS + group * RUN + (GLU ? tile : 2 * tile + lower);
    return row_of(args, work, GLU && lower, row);
}

DEVICE void multiply_stage(float (&sums)[4][8][4], const uint4* stage, int band, int first_token) {
    constexpr int HELD = STEPS == 1 ? 1 : 2;
    int group = LANE / 4;
    UNROLL for (int quad = 0; quad < ROW_VECTORS; quad += 4) {
        int vector = quad + LANE % 4;
        uint4 raw[4][2];
        UNROLL for (int i = 0; i < 8; i++) raw[i / 2][i % 2] = stage[weight_slot(band * 64 + 8 * i + group, vector)];
        UNROLL for (int step = 0; step < STEPS; step += HELD) {
            int col = vector * VECTOR_COLS + 4 * step;
            uint4 x[8];
            UNROLL for (int n = 0; n < 8; n++) {
                const uint4* from = stage + input_slot(first_token + 8 * n + group, col / 8);
                if (HELD == 2) x[n] = *from;
                else x[n].x = ((const u32*)from)[col % 8 / 2], x[n].y = ((const u32*)from)[col % 8 / 2 + 1];
            }
            UNROLL for (int held = 0; held < HELD; held++)
                UNROLL for (int m = 0; m < 4; m++) {
                    u32 fragments[TERMS][4];
                    weight_fragments(raw[m][0], raw[m][1], step + held, fragments);
                    UNROLL for (int term = 0; term < TERMS; term++)
                        UNROLL for (int n = 0; n < 8; n++)
                            mma(sums[m][n], fragments[term], word(x[n], 2 * held), word(x[n], 2 * held + 1));
                }
        }
    }
}

KERNEL(THREADS, 1, ProductArgs) {
    DYNAMIC_SHARED(shared);
    uint4* stages = (uint4*)shared;
    begin();
    Work work = find_work(args, TOKENS);

    // Offsets in vectors, which take half the registers of pointers.
    u32 weight_from[WEIGHT_COPIES], input_from[INPUT_COPIES];
    UNROLL for (int i = 0; i < WEIGHT_COPIES; i++) {
        int index = threadIdx.x + i * THREADS;
        weight_from[i] = (staged_row(args, work, index / ROW_VECTORS).bytes - work.weights) / 16 + index % ROW_VECTORS;
    }
    UNROLL for (int i = 0; i < INPUT_COPIES; i++) {
        u32 index = threadIdx.x + i * THREADS;
        input_from[i] = (input_of(args, output_row(work, min(index / 8, work.count - 1))) - args.input) / 8 + index % 8;
    }
    u32 steps = args.cols / COLS;
    auto fetch = [&](u32 step) {
        if (step < steps) {
            uint4* stage = stages + step % STAGES * STAGE_VECTORS;
            UNROLL for (int i = 0; i < WEIGHT_COPIES; i++) {
                int index = threadIdx.x + i * THREADS;
                copy_async(stage + weight_slot(index / ROW_VECTORS, index % ROW_VECTORS),
                           (const uint4*)work.weights + weight_from[i] + step * ROW_VECTORS);
            }
            UNROLL for (int i = 0; i < INPUT_COPIES; i++) {
                u32 index = threadIdx.x + i * THREADS;
                copy_async(stage + input_slot(index / 8, index % 8), (const uint4*)args.input + input_from[i] + step * 8,
                           index / 8 < work.count);
            }
        }
        commit_copies();
    };
    UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);

    int band = WARP % BANDS, first_token = WARP / BANDS * 64;
    WeightRow scaled[2] = {staged_row(args, work, band * 64), staged_row(args, work, band * 64 + 8)};
    float scales[2] = {usable_scale(scaled[0], 0), usable_scale(scaled[1], 0)}, next[2] = {scales[0], scales[1]};
    float sums[4][8][4] = {};
    for (u32 step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        if ((u32)first_token >= work.count) continue;
        if (SCALE_BLOCK && step * COLS % SCALE_STEP == 0) {
            UNROLL for (int r = 0; r < 2; r++) {
                float ratio = __fdividef(scales[r], next[r]);
                UNROLL for (int i = 0; i < 64; i++) sums[i / 16][i / 2 % 8][2 * r + i % 2] *= ratio;
                scales[r] = next[r];
                next[r] = usable_scale(scaled[r], min(step * COLS + SCALE_STEP, args.cols - 1));
            }
        }
        multiply_stage(sums, stages + step % STAGES * STAGE_VECTORS, band, first_token);
    }

    u32 row = (blockIdx.x * BANDS + band) * BAND_ROWS + LANE / 4 * RUN;
    UNROLL for (int i = 0; i < 16; i++) {
        u32 token = first_token + i / 2 * 8 + LANE % 4 * 2 + i % 2;
        if (token >= work.count) break;
        float run[RUN];
        UNROLL for (int m = 0; m < 4; m++) {
            float upper = sums[m][i / 2][i % 2] * scales[0], lower = sums[m][i / 2][2 + i % 2] * scales[1];
            if (GLU) run[m] = silu(upper) * lower;
            else run[2 * m % RUN] = upper, run[(2 * m + 1) % RUN] = lower;
        }
        emit_run(args, output_row(work, token), row, run);
    }
}
