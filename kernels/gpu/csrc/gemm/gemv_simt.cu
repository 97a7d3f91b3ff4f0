// GEMV (skinny GEMM) in f32 without matrix cores (SIMT), dense or grouped. It is memory-bound. A team of LANES threads
// takes two rows, or a gate's and an up's, so that both meet the same inputs. Each thread has DEPTH runs of both in
// flight, and scales a run's sum instead of its weights. A token's arithmetic does not depend on TOKENS.
#include "gemm/gemm.cuh"
#include "gemm/weight_runs.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = THREADS / LANES * (GLU ? 1 : 2);
constexpr int PIECE = RUN < 8 ? RUN : 8;

// Leaves a team's totals in its first thread.
DEVICE void add_up(float (&sums)[TOKENS][2]) {
    UNROLL
    for (int i = 0; i < 2 * TOKENS; i++)
        sums[i / 2][i % 2] = warp_sum<(LANES < 32 ? LANES : 32)>(sums[i / 2][i % 2]);
    if constexpr (LANES > 32) {
        __shared__ float parts[THREADS / 32][2 * TOKENS];
        __syncthreads();
        UNROLL
        for (int i = 0; i < 2 * TOKENS; i++) {
            if (LANE == 0)
                parts[WARP][i] = sums[i / 2][i % 2];
        }
        __syncthreads();
        if (threadIdx.x % LANES)
            return;
        for (int warp = 1; warp < LANES / 32; warp++) {
            UNROLL
            for (int i = 0; i < 2 * TOKENS; i++)
                sums[i / 2][i % 2] += parts[WARP + warp][i];
        }
    }
}

KERNEL(gemv_simt, THREADS, 1, GemmArgs) {
    Work work = find_work(args, TOKENS);
    if (!work.count)
        return;
    fetch_missed_rows(args, work, blockIdx.x * ROWS, ROWS);
    u32 runs = args.cols / RUN;
    u32 row = blockIdx.x * ROWS + threadIdx.x / LANES * (GLU ? 1 : 2);
    u32 other = GLU ? row : row + 1;
    WeightRow rows[2] = {row_of(args, work, false, row), row_of(args, work, GLU, other)};
    Affine affines[2] = {affine_of(args, work, false, row), affine_of(args, work, GLU, other)};
    for (u32 base = 0; base < work.count; base += TOKENS) {
        // Places past the last token repeat it, and their results are dropped.
        const bf16* inputs[TOKENS];
        UNROLL
        for (int t = 0; t < TOKENS; t++)
            inputs[t] = input_of(args, output_row(work, min(base + t, work.count - 1)));
        float sums[TOKENS][2] = {};
        for (u32 first = threadIdx.x % LANES; first < runs; first += DEPTH * LANES) {
            // Past the end of the row the last run repeats with a scale of 0: a branch would keep the loads apart.
            Run held[DEPTH][2];
            float scales[DEPTH][2];
            UNROLL
            for (int i = 0; i < 2 * DEPTH; i++) {
                u32 wanted = first + i / 2 * LANES;
                u32 index = min(wanted, runs - 1);
                load_run(held[i / 2][i % 2], GLU && i % 2, rows[i % 2], index, args.cols);
                scales[i / 2][i % 2] = scale_at(rows[i % 2], index * RUN) * (wanted < runs ? RUN_FACTOR : 0.0f);
            }
            keep_order();
            UNROLL
            for (int d = 0; d < DEPTH; d++) {
                float weights[2][RUN];
                float parts[TOKENS][2] = {};
                UNROLL
                for (int r = 0; r < 2; r++)
                    unpack(held[d][r], weights[r]);
                UNROLL
                for (int col = 0; col < RUN; col += PIECE) {
                    UNROLL
                    for (int t = 0; t < TOKENS; t++) {
                        float x[PIECE];
                        load_floats(x, inputs[t] + min(first + d * LANES, runs - 1) * RUN + col);
                        UNROLL
                        for (int i = 0; i < 2 * PIECE; i++)
                            parts[t][i % 2] = fmaf(weights[i % 2][col + i / 2], x[i / 2], parts[t][i % 2]);
                    }
                    UNROLL
                    for (int i = 0; i < 2 * TOKENS && TOKENS > 1; i++)
                        settle(parts[i / 2][i % 2]);
                    keep_order<TOKENS == 1>();
                }
                UNROLL
                for (int i = 0; i < 2 * TOKENS; i++)
                    sums[i / 2][i % 2] = fmaf(parts[i / 2][i % 2], scales[d][i % 2], sums[i / 2][i % 2]);
            }
        }
        add_up(sums);
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            if (threadIdx.x % LANES || base + t >= work.count)
                break;
            u32 out = output_row(work, base + t);
            float upper = affines[0](sums[t][0]);
            float lower = affines[1](sums[t][1]);
            emit(args, out, row, GLU ? activate(args, upper, lower) : upper);
            if (!GLU)
                emit(args, out, other, lower);
        }
    }
    time_fetched_expert(args, work);
}
