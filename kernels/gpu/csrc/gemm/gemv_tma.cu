// Hopper's GEMV for block formats, in work items of up to 8 tokens, dense or grouped, with persistent blocks. A block
// takes a run of tiles of 16 rows, which TMA brings into a ring of stages in shared memory. Each consumer warp has 256
// of the columns, and keeps those of the input in registers. Of two more warps, one is the producer, and the other adds
// up the consumers' sums: a single warp's latency for both would bound the kernel.
//
// gemv.cu loads a block's scattered fields through L1, which cannot keep up with memory as fast as this.
#define TENSOR_CORES
#include "gemm/gemm.cuh"

constexpr int ROWS = GLU ? 8 : 16;
constexpr int SPAN = 256;
#define CONSUMERS (blockDim.x / 32 - 2)

// A stage is full once its tile has arrived and its last sums have been read, and done once it has its new sums.
struct Barriers {
    u64 full[GEMV_MAX_STAGES], done[GEMV_MAX_STAGES];
};

// A place in a block's run of tiles, and the stage and phase of that tile in the ring.
struct Cursor {
    Work work;
    u32 item, first_row, stage, phase;
};

DEVICE Cursor cursor_at(const GemmArgs& args, u32 tile) {
    u32 tiles = divide_up(args.rows, ROWS);
    return {work_item(args, tile / tiles, 8), tile / tiles, tile % tiles * ROWS, 0, 0};
}

DEVICE void next_stage(const TmaGemvArgs& args, Cursor& at) {
    if (++at.stage == args.stages) {
        at.stage = 0;
        at.phase ^= 1;
    }
}

// There must be a next tile. Returns whether that begins another work item.
DEVICE bool advance(const TmaGemvArgs& args, Cursor& at) {
    next_stage(args, at);
    at.first_row += ROWS;
    if (at.first_row < args.gemm.rows)
        return false;
    at.first_row = 0;
    at.work = work_item(args.gemm, ++at.item, 8);
    return true;
}

// A stage holds the upper 8 rows, the lower 8, and then each consumer's sums.
DEVICE u8* staged_row(const TmaGemvArgs& args, u8* stages, const Cursor& at, bool lower, u32 index) {
    return stages + at.stage * args.stage_bytes +
           (lower ? 8 * args.upper_pitch + index * args.lower_pitch : index * args.upper_pitch);
}
DEVICE float4* staged_sums(const TmaGemvArgs& args, u8* stages, const Cursor& at) {
    return (float4*)staged_row(args, stages, at, true, 8) + LANE;
}

// The H2D fetch of a missed expert passes through the stages, and goes on to its slot in the cache.
struct Fill {
    u8* to;
    u32 bytes;
};

// The first 16 lanes each copy a row if the stage pads them. Otherwise two of them copy 8 rows each.
DEVICE void produce(const TmaGemvArgs& args, Barriers& barriers, u8* stages, Cursor at, u32 tiles) {
    const GemmArgs& gemm = args.gemm;
    bool lower = LANE / 8;
    bool second = GLU && lower;
    u32 width = row_bytes(second, gemm.cols);
    u32 max_rows = width != (lower ? args.lower_pitch : args.upper_pitch) ? 1 : LANE % 8 ? 0 : 8;
    u64 matrix = second ? gemm.second.weights : gemm.first.weights;
    __shared__ Fill fills[GEMV_MAX_STAGES][16];
    _Pragma("unroll 1")
    for (u32 tile = 0; tile < tiles + args.stages; tile++) {
        u32 row = at.first_row + LANE % ROWS;
        // Widened to whole vectors, which stay within the matrix's padding.
        u32 bytes = (min(max_rows, gemm.rows - min(row, gemm.rows)) * width + 15) / 16 * 16;
        u64 offset = matrix + (u64)row * width;
        u8* staged = staged_row(args, stages, at, lower, LANE % 8);
        Fill& fill = fills[at.stage][LANE];
        if (tile >= args.stages) {
            await_phase(barriers.done + at.stage, at.phase ^ 1);
            if (fill.bytes)
                store_bulk(fill.to, staged, fill.bytes);
        }
        if (tile < tiles) {
            load_bulk(staged, (at.work.source ? at.work.source : at.work.weights) + offset, bytes,
                      barriers.full + at.stage);
            fill = {at.work.weights + offset, at.work.source ? bytes : 0};
        }
        if (tile + 1 < tiles)
            advance(args, at);
        else
            next_stage(args, at);
    }
}

DEVICE void reduce(const TmaGemvArgs& args, Barriers& barriers, u8* stages, Cursor at, u32 tiles) {
    const GemmArgs& gemm = args.gemm;
    u32 token = LANE % 4 * 2;
    u32 outputs[2];
    if ((u32)LANE < args.stages)
        arrive(barriers.full + LANE);
    before_input(gemm);
    _Pragma("unroll 1")
    for (u32 tile = 0; tile < tiles; tile++) {
        if (!tile || advance(args, at)) {
            UNROLL
            for (int i = 0; i < 2; i++)
                outputs[i] = output_row(at.work, min(token + i, at.work.count - 1));
        }
        u32 row = at.first_row + LANE / 4;
        Affine affines[2] = {affine_of(gemm, at.work, false, row), affine_of(gemm, at.work, GLU, GLU ? row : row + 8)};
        const float4* sums = staged_sums(args, stages, at);
        await_phase(barriers.done + at.stage, at.phase);
        float total[4] = {};
        _Pragma("unroll 2")
        for (u32 warp = 0; warp < CONSUMERS; warp++) {
            float4 part = sums[32 * warp];
            total[0] += part.x;
            total[1] += part.y;
            total[2] += part.z;
            total[3] += part.w;
        }
        __syncwarp();
        if (LANE == 0)
            arrive(barriers.full + at.stage);
        UNROLL
        for (int i = 0; i < 2; i++) {
            if (token + i < at.work.count)
                emit_rows(gemm, outputs[i], row, affines[0](total[i]), affines[1](total[2 + i]));
        }
        time_fetched_expert(gemm, at.work, LANE == 0);
    }
}

// A lane has 64 consecutive columns of the input.
typedef uint4 Inputs[8];

DEVICE u32 first_column() {
    return WARP * SPAN + LANE % 4 * 64;
}

DEVICE void multiply_half(float (&sums)[4], const WeightRow (&rows)[2], const Inputs& x, int half, u32 cols) {
    u32 pairs[2][16];
    UNROLL
    for (int r = 0; r < 2; r++)
        group_pairs(GLU && r, rows[r], min(first_column(), cols - 64) / 64 * 2 + half, cols, pairs[r]);
    UNROLL
    for (int step = 0; step < 8; step++) {
        u32 fragment[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            fragment[i] = pairs[i % 2][2 * step + i / 2];
        const uint4& inputs = x[4 * half + step / 2];
        mma(sums, fragment, word(inputs, step % 2 * 2), word(inputs, step % 2 * 2 + 1));
    }
}

// Past the end of the row, a lane repeats the last weights, and meets them with zeros. Lanes past the last token repeat
// it, and their results are dropped.
DEVICE void consume(const TmaGemvArgs& args, Barriers& barriers, u8* stages, Cursor at, u32 tiles) {
    const GemmArgs& gemm = args.gemm;
    Inputs x;
    for (u32 tile = 0; tile < tiles; tile++) {
        if (!tile || advance(args, at)) {
            const bf16* input = input_of(gemm, output_row(at.work, min(LANE / 4, at.work.count - 1)));
            if (!tile)
                before_input(gemm);
            UNROLL
            for (int i = 0; i < 8; i++)
                x[i] =
                    first_column() < gemm.cols ? ((const uint4*)(input + first_column()))[i] : make_uint4(0, 0, 0, 0);
        }

        WeightRow rows[2] = {{staged_row(args, stages, at, false, LANE / 4)},
                             {staged_row(args, stages, at, true, LANE / 4)}};
        await_phase(barriers.full + at.stage, at.phase);
        // Two sums halve the chain of multiplications that wait for each other.
        float parts[2][4] = {};
        UNROLL
        for (int half = 0; half < 2; half++)
            multiply_half(parts[half], rows, x, half, gemm.cols);
        auto sum = [&](int i) { return parts[0][i] + parts[1][i]; };
        staged_sums(args, stages, at)[32 * WARP] = make_float4(sum(0), sum(1), sum(2), sum(3));
        __syncwarp();
        if (LANE == 0)
            arrive(barriers.done + at.stage);
    }
}

KERNEL(gemv_tma, 32 * (GEMV_MAX_CONSUMERS + 2), 1, TmaGemvArgs) {
    DYNAMIC_SHARED(stages);
    __shared__ Barriers barriers;
    const GemmArgs& gemm = args.gemm;
    if (threadIdx.x == 0) {
        _Pragma("unroll 1")
        for (u32 stage = 0; stage < args.stages; stage++) {
            init_mbarrier(barriers.full + stage, 16 + 1);
            init_mbarrier(barriers.done + stage, CONSUMERS);
        }
        share_with_tensor_cores();
    }
    __syncthreads();
    before_list(gemm);

    // A list's unused entries come last.
    u32 items = gemm.list ? 0 : divide_up(gemm.dense.count, 8);
    _Pragma("unroll 1")
    for (u32 first = 0; first < gemm.items; first += 32)
        items += __popc(ballot(first + LANE < gemm.items && gemm.list[first + LANE].count));
    u32 tiles = items * divide_up(gemm.rows, ROWS);
    u32 longer = tiles % gridDim.x;
    u32 count = tiles / gridDim.x + (blockIdx.x < longer);
    if (!count)
        return exit_unused();
    Cursor first = cursor_at(gemm, blockIdx.x * (tiles / gridDim.x) + min(blockIdx.x, longer));
    if ((u32)WARP < CONSUMERS)
        consume(args, barriers, stages, first, count);
    else if ((u32)WARP == CONSUMERS)
        reduce(args, barriers, stages, first, count);
    else if (LANE < 16)
        produce(args, barriers, stages, first, count);
    before_exit(gemm);
}
