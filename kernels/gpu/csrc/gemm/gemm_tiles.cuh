// What the tiled GEMMs share: staging tiles in shared memory, rescaling between blocks of columns, and the epilogue.

constexpr int TOKENS = 128;
constexpr int COLS = 64;
constexpr int ROW_VECTORS = COLS / VECTOR_COLS;

// Looks the block's output rows up once. A barrier must follow before they are read.
DEVICE void list_outputs(u32 (&rows)[TOKENS], const Work& work) {
    if (threadIdx.x < TOKENS)
        rows[threadIdx.x] = output_row(work, min(threadIdx.x, work.count - 1));
}

#include "gemm/block_scales.cuh"

template <int TILES_N>
DEVICE void rescale(float (&sums)[TILES_N][4], const float (&ratios)[2]) {
    UNROLL
    for (int i = 0; i < 4 * TILES_N; i++)
        sums[i / 4][i % 4] *= ratios[i / 2 % 2];
}

// Stores a lane's results. Its rows were dealt out so that for each token it has a run of consecutive results from
// `row` on: each of its TILES_M tiles gives two, or with GLU one.
template <int TILES_M, int TILES_N>
DEVICE void emit_tiles(const GemmArgs& args, const Work& work, const float (&sums)[TILES_M][TILES_N][4],
                       const Scales& scales, const u32* outputs, int tokens, u32 row) {
    constexpr int RUN = GLU ? TILES_M : 2 * TILES_M;
    Affine affines[TILES_M][2];
    UNROLL
    for (int i = 0; i < 2 * TILES_M; i++) {
        affines[i / 2][i % 2] = affine_of(args, work, GLU && i % 2, row + (GLU ? i / 2 : i));
        affines[i / 2][i % 2].scale *= scales.current[i % 2];
    }
    auto each_token = [&](auto store) {
        UNROLL
        for (int i = 0; i < 2 * TILES_N; i++) {
            int token = i / 2 * 8 + LANE % 4 * 2 + i % 2;
            float run[RUN];
            UNROLL
            for (int m = 0; m < TILES_M; m++) {
                float upper = affines[m][0](sums[m][i / 2][i % 2]);
                float lower = affines[m][1](sums[m][i / 2][2 + i % 2]);
                if (GLU)
                    run[m] = activate(args, upper, lower);
                else {
                    run[2 * m % RUN] = upper;
                    run[(2 * m + 1) % RUN] = lower;
                }
            }
            if (token < tokens)
                store(outputs[token], run);
        }
    };
    auto start = [&](u32 output) { return (u64)output * args.out_stride + row; };
    float scale = args.scale;
    if (row >= args.rows)
        return;
    if (row + RUN > args.rows || ((u64)args.out | args.out_stride * 2) % 16) {
        each_token([&](u32 output, const float* run) {
            UNROLL
            for (int i = 0; i < RUN; i++)
                emit(args, output, row + i, run[i]);
        });
    } else if (GLU || args.store == STORE_BF16) {
        each_token([&](u32 output, const float* run) {
            u32* out = (u32*)((bf16*)args.out + start(output));
            if (RUN == 2)
                *out = pack_bf16(run[0] * scale, run[1] * scale);
            UNROLL
            for (int i = 0; i + 4 <= RUN; i += 4)
                *(uint2*)(out + i / 2) = make_uint2(pack_bf16(run[i] * scale, run[i + 1] * scale),
                                                    pack_bf16(run[i + 2] * scale, run[i + 3] * scale));
        });
    } else {
        each_token([&](u32 output, const float* run) {
            UNROLL
            for (int i = 0; i + 4 <= RUN; i += 4) {
                float4* out = (float4*)((float*)args.out + start(output) + i);
                float4 values = make_float4(run[i] * scale, run[i + 1] * scale, run[i + 2] * scale, run[i + 3] * scale);
                if (args.store == STORE_ADD)
                    add_to(out, values);
                else
                    *out = values;
            }
        });
    }
}

// Where each of a thread's copies of 16 bytes starts, counted in vectors, which take half the registers of pointers.
template <int THREADS, int ROWS>
struct Sources {
    static constexpr int WEIGHT_COPIES = ROWS * ROW_VECTORS / THREADS;
    static constexpr int INPUT_COPIES = TOKENS * 8 / THREADS;
    u32 weights[WEIGHT_COPIES], inputs[INPUT_COPIES];
    // With BLOCK_QUANT, each thread decodes one staged row instead of copying weights.
    WeightRow row;
};

template <int THREADS, int ROWS, class StagedRow>
DEVICE void find_sources(Sources<THREADS, ROWS>& sources, const GemmArgs& args, const Work& work,
                         StagedRow staged_row) {
    sources.row = staged_row(threadIdx.x);
    UNROLL
    for (int i = 0; i < sources.WEIGHT_COPIES; i++) {
        u32 index = threadIdx.x + i * THREADS;
        sources.weights[i] = (staged_row(index / ROW_VECTORS).bytes - work.weights) / 16 + index % ROW_VECTORS;
    }
    UNROLL
    for (int i = 0; i < sources.INPUT_COPIES; i++) {
        u32 index = threadIdx.x + i * THREADS;
        sources.inputs[i] =
            (input_of(args, output_row(work, min(index / 8, work.count - 1))) - args.input) / 8 + index % 8;
    }
}

// Starts the copies of one step's 64 columns. The slot functions place a row's vector within the stage.
template <int THREADS, int ROWS, class WeightSlot, class InputSlot>
DEVICE void fetch_stage(uint4* stage, const Sources<THREADS, ROWS>& sources, const GemmArgs& args, const Work& work,
                        u32 step, WeightSlot weight_slot, InputSlot input_slot) {
    if (step * COLS < args.cols) {
        const uint4* inputs = (const uint4*)args.input + step * 8;
#if !BLOCK_QUANT
        const uint4* weights = (const uint4*)work.weights + step * ROW_VECTORS;
        UNROLL
        for (int i = 0; i < sources.WEIGHT_COPIES; i++) {
            u32 row = threadIdx.x / ROW_VECTORS + i * (THREADS / ROW_VECTORS);
            copy_async(stage + weight_slot(row, threadIdx.x % ROW_VECTORS), weights + sources.weights[i]);
        }
#endif
        UNROLL
        for (int i = 0; i < sources.INPUT_COPIES; i++) {
            u32 token = threadIdx.x / 8 + i * (THREADS / 8);
            if (token < work.count)
                copy_async(stage + input_slot(token, threadIdx.x % 8), inputs + sources.inputs[i]);
        }
#if BLOCK_QUANT
        bool second = GLU && threadIdx.x / 8 % 2;
        prefetch(sources.row.bytes + row_bytes(second, min(step * COLS + 256, args.cols - COLS)));
        u32 pairs[32];
        packed_weights(second, sources.row, step, args.cols, pairs);
        UNROLL
        for (int i = 0; i < 8; i++)
            stage[weight_slot(threadIdx.x, i)] =
                make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
#endif
    }
    commit_copies();
}
