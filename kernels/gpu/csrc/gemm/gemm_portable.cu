// GEMM and grouped GEMM without tensor cores, for any shape: a warp for each row of weights, eight tokens at a time.
#include "gemm/gemm.cuh"

constexpr int TOKENS = 8;
constexpr int ROWS = 4;

KERNEL(gemm_portable, 32 * ROWS, 1, GemmArgs) {
    pdl_begin();
    Work work = find_work(args, TOKENS);
    if (!work.count)
        return;
    fetch_missed_rows(args, work, blockIdx.x * ROWS, ROWS);
    u32 row = blockIdx.x * ROWS + WARP;
    WeightRow first = row_of(args, work, false, row);
    WeightRow second = row_of(args, work, GLU, row);
    for (u32 base = 0; base < work.count; base += TOKENS) {
        const bf16* inputs[TOKENS];
        UNROLL
        for (int i = 0; i < TOKENS; i++)
            inputs[i] = input_of(args, output_row(work, min(base + i, work.count - 1)));
        float sums[TOKENS][2] = {};
        auto add = [&](u32 col, float a, float b) {
            UNROLL
            for (int i = 0; i < TOKENS; i++) {
                if (base + i >= work.count)
                    break;
                float x = bf16_value(inputs[i][col]);
                sums[i][0] += a * x;
                sums[i][1] += b * x;
            }
        };
#if BLOCK_QUANT
        for (u32 group = LANE; 32 * group < args.cols; group += 32) {
            float a[32];
            float b[32] = {};
            group_values(false, first, group, args.cols, a);
            if (GLU)
                group_values(true, second, group, args.cols, b);
            for (u32 i = 0; i < min(32u, args.cols - 32 * group); i++)
                add(32 * group + i, a[i], b[i]);
        }
#else
        for (u32 col = LANE; col < args.cols; col += 32)
            add(col, weight_at(first, col), GLU ? weight_at(second, col) : 0.0f);
#endif
        UNROLL
        for (int i = 0; i < TOKENS; i++) {
            if (base + i >= work.count)
                break;
            float sum = affine_of(args, work, false, row)(warp_sum(sums[i][0]));
            if (GLU)
                sum = activate(args, sum, affine_of(args, work, true, row)(warp_sum(sums[i][1])));
            if (LANE == 0)
                emit(args, output_row(work, base + i), row, sum);
        }
    }
    time_fetched_expert(args, work);
}
