// GEMM and grouped GEMM on Hopper's asynchronous tensor cores (WGMMA). A block takes 128 rows of weights, as two tiles
// of 64: while one is multiplied, the other's next columns are decoded into registers. Two blocks fit on a
// multiprocessor, and hide each other's start and end.
#define TENSOR_CORES
#include "gemm/gemm.cuh"
#include "gemm/gemm_tiles.cuh"

constexpr int THREADS = 128;
constexpr int ROWS = 128;
constexpr int RUN = GLU ? 2 : 4;
// Inputs come first, in the 128-byte swizzle that the tensor cores read. Weight rows are padded instead.
constexpr int STRIDE = ROW_VECTORS + 1;
constexpr int STAGE_VECTORS = TOKENS * 8 + ROWS * STRIDE;

DEVICE u32 input_slot(u32 token, u32 vector) {
    return token * 8 + (vector ^ token % 8);
}
DEVICE u32 weight_slot(u32 row, u32 vector) {
    return TOKENS * 8 + row * STRIDE + vector;
}

// A warp's 32 staged rows are its 16 of each tile.
DEVICE WeightRow staged_row(const GemmArgs& args, const Work& work, u32 staged) {
    u32 warp = staged / 32;
    u32 tile = staged / 16 % 2;
    u32 lower = staged / 8 % 2;
    u32 group = staged % 8;
    u32 row = ((blockIdx.x * 4 + warp) * 8 + group) * RUN + (GLU ? tile : 2 * tile + lower);
    return row_of(args, work, GLU && lower, row);
}

// Here columns keep their order, since the inputs are read straight from shared memory.
DEVICE void decode_tile(u32 (&fragments)[4][TERMS][4], const uint4* stage, int tile) {
    const u8* first =
        (const u8*)(stage + weight_slot(32 * WARP + 16 * tile + LANE / 4, 0)) + LANE % 4 * 2 * WEIGHT_BYTES;
    UNROLL
    for (int k = 0; k < 4; k++) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const u8* pair = first + i % 2 * 8 * STRIDE * 16 + (16 * k + i / 2 * 8) * WEIGHT_BYTES;
            uint4 raw = {WEIGHT_BYTES == 1 ? *(const unsigned short*)pair : *(const u32*)pair,
                         WEIGHT_BYTES == 4 ? ((const u32*)pair)[1] : 0};
            u32 terms[TERMS];
            weight_pair(raw, 0, terms);
            UNROLL
            for (int term = 0; term < TERMS; term++)
                fragments[k][term][i] = terms[term];
        }
    }
}

KERNEL(gemm_wgmma, THREADS, 1, GemmArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ u32 outputs[TOKENS];
    uint4* stages = (uint4*)(shared + -shared_address(shared) % 1024);
    pdl_begin();
    Work work = find_work(args, TOKENS);
    list_outputs(outputs, work);
    Sources<THREADS, ROWS> sources;
    find_sources(sources, args, work, [&](u32 staged) { return staged_row(args, work, staged); });
    auto fetch = [&](u32 step) {
        fetch_stage(stages + step % STAGES * STAGE_VECTORS, sources, args, work, step, weight_slot, input_slot);
    };
    UNROLL
    for (int step = 0; step < STAGES - 2; step++)
        fetch(step);

    Scales scales = first_scales(staged_row(args, work, 32 * WARP), staged_row(args, work, 32 * WARP + 8));
    float sums[2][16][4] = {};
    float ratios[2];
    u32 fragments[2][4][TERMS][4];
    auto starts_block = [&](u32 step) {
        return SCALE_BLOCK && step * COLS % SCALE_STEP == 0 && step * COLS < args.cols;
    };
    auto enter = [&](u32 step) {
        await_copies<STAGES - 3>();
        share_with_tensor_cores();
        __syncthreads();
        // The stage two back is free: every warp saw its matmuls end before the barrier.
        fetch(step + STAGES - 2);
        if (starts_block(step))
            advance_scales(scales, ratios, step * COLS, args.cols);
    };
    auto prepare = [&](u32 step, int tile) {
        decode_tile(fragments[tile], stages + step % STAGES * STAGE_VECTORS, tile);
        if (starts_block(step))
            rescale(sums[tile], ratios);
    };
    auto multiply = [&](u32 step, int tile) {
        begin_warpgroup(sums[tile], fragments[tile]);
        UNROLL
        for (int i = 0; i < 4 * TERMS; i++)
            warpgroup_mma(sums[tile], fragments[tile][i / TERMS][i % TERMS], stages + step % STAGES * STAGE_VECTORS,
                          i / TERMS);
        commit_warpgroup();
    };
    enter(0);
    prepare(0, 0);
    // No matmul may be pending at the end of a turn, or the assembler makes them all wait for each other.
    for (u32 step = 0; step * COLS < args.cols; step++) {
        multiply(step, 0);
        prepare(step, 1);
        multiply(step, 1);
        enter(step + 1);
        await_warpgroup<1>(sums[0]);
        prepare(step + 1, 0);
        await_warpgroup<0>(sums[1]);
    }
    emit_tiles(args, work, sums, scales, outputs, work.count, ((blockIdx.x * 4 + WARP) * 8 + LANE / 4) * RUN);
}
