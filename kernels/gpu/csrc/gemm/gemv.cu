// GEMV (skinny GEMM) for decode, dense or grouped. It is memory-bound. A block takes 16 rows of weights straight from
// memory into tensor-core fragments, and its warps share out the columns. A token's arithmetic depends only on the
// number of warps, not on TILES or on the other tokens.
#define TENSOR_CORES
#include "gemm/gemm.cuh"

#if BLOCK_QUANT
#include "gemm/gemv_block_quant.cuh"
#else
#include "gemm/gemv_elements.cuh"
#endif

constexpr int ROWS = GLU ? 8 : 16;

KERNEL(gemv, 512, 1, GemmArgs) {
    DYNAMIC_SHARED(shared);
    float4* partial = (float4*)shared;
    before_list(args);
    Work work = find_work(args, 8 * TILES);
    if (!work.count)
        return exit_unused();
    fetch_missed_rows(args, work, blockIdx.x * ROWS, ROWS);

    u32 warps = blockDim.x / 32;
    u32 row = blockIdx.x * ROWS + LANE / 4;
    u32 lower_row = GLU ? row : row + 8;
    WeightRow rows[2] = {row_of(args, work, false, row), row_of(args, work, GLU, lower_row)};
    float scales[2] = {scale_of(args, work, false, row), scale_of(args, work, GLU, lower_row)};
    for (u32 base = 0; base < work.count; base += 8 * TILES) {
        Span span;
        u32 start = WARP * SPAN;
        load_span(span, rows, start, args.cols);
        // Lanes past the last token repeat it, and their results are dropped.
        const bf16* inputs[TILES];
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            inputs[tile] = input_of(args, output_row(work, min(base + 8 * tile + LANE / 4, work.count - 1)));
        if (base == 0)
            before_input(args);

        float sums[TILES][4] = {};
        while (true) {
            multiply_span(sums, span, inputs, start, args.cols);
            start += warps * SPAN;
            if (start >= args.cols)
                break;
            load_span(span, rows, start, args.cols);
        }

        Affine affines[2] = {{scales[0], bias_of(args, work, false, row)},
                             {scales[1], bias_of(args, work, GLU, lower_row)}};
        if (base)
            __syncthreads();
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            partial[(WARP * TILES + tile) * 32 + LANE] =
                make_float4(sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]);
        __syncthreads();
        for (u32 tile = WARP; tile < TILES; tile += warps) {
            u32 token = base + 8 * tile + LANE % 4 * 2;
            if (token >= work.count)
                continue;
            float total[4] = {};
            for (u32 warp = 0; warp < warps; warp++) {
                float4 part = partial[(warp * TILES + tile) * 32 + LANE];
                total[0] += part.x;
                total[1] += part.y;
                total[2] += part.z;
                total[3] += part.w;
            }
            UNROLL
            for (int i = 0; i < 2; i++) {
                if (token + i < work.count)
                    emit_rows(args, output_row(work, token + i), row, affines[0](total[i]), affines[1](total[2 + i]));
            }
        }
    }
    time_fetched_expert(args, work);
    before_exit(args);
}
