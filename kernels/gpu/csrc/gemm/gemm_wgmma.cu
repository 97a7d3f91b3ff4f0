// GEMM and grouped GEMM on Hopper, with WGMMA and warp specialization. Blocks are persistent, and take tiles of 128
// rows of weights and up to 256 tokens in turn, 64 columns at a step. Weights are the left operand: a warp decodes its
// 16 rows into registers while its last step multiplies. Tokens are the right one, so a tile of few tokens takes a
// narrow WGMMA.
#define TENSOR_CORES
#include "gemm/gemm.cuh"
#include "gemm/gemm_tiles.cuh"
#include "platform/warp_specialization.cuh"

constexpr int ROWS = 128;
constexpr int TOKENS = 256;
constexpr int COLS = 64;
constexpr int ROW_VECTORS = COLS / VECTOR_COLS;
// The padding spreads a warp's rows over the banks.
constexpr int STRIDE = 16 * ROW_VECTORS + 16;
// Work items whose tiles are taken together, so that blocks find each other's weights and inputs in L2.
constexpr u32 RASTER_ITEMS = 8;
// Bytes between prefetches of a row.
constexpr u32 PREFETCH = 64;

// Block formats are decoded straight from memory, and pass through one buffer on their way to fragments.
struct Stages {
    u8 inputs[STAGES][TOKENS * 128];
    u8 weights[BLOCK_QUANT ? 1 : STAGES][ROWS * STRIDE];
};

// What the producer looks up for the consumers.
struct Tile {
    Work work;
    u32 row_block;
    u32 outputs[TOKENS];
};
struct Pipeline {
    Ring<STAGES> step_ring;
    Ring<2> tile_ring;
    Tile tiles[2];
};

DEVICE u32 item_count(const GemmArgs& args) {
    return args.list_length ? *args.list_length : args.items;
}
DEVICE u32 row_blocks(const GemmArgs& args) {
    return divide_up(args.rows, GLU ? ROWS / 2 : ROWS);
}

// A lane's two rows, eight apart in the stage, are neighbours in the result, or with GLU a gate's and an up's.
DEVICE bool is_second(u32 staged) {
    return GLU && staged / 8 % 2;
}
DEVICE u32 result_row(u32 row_block, u32 staged) {
    u32 pair = row_block * ROWS / 2 + staged / 16 * 8 + staged % 8;
    return GLU ? pair : 2 * pair + staged / 8 % 2;
}
DEVICE WeightRow staged_row(const GemmArgs& args, const Work& work, u32 row_block, u32 staged) {
    return row_of(args, work, is_second(staged), result_row(row_block, staged));
}

// `n` counts the block's steps.
DEVICE void produce_tile(const GemmArgs& args, const Work& work, u32 row_block, u32& n, Stages& stages,
                         Ring<STAGES>& ring) {
    constexpr int INPUT_COPIES = TOKENS * 8 / WARPGROUP;
    constexpr int WEIGHT_COPIES = BLOCK_QUANT ? 0 : ROW_VECTORS;
    // Where each copy starts, counted in vectors, which take half the registers of pointers.
    u32 inputs[INPUT_COPIES], weights[WEIGHT_COPIES + 1];
    UNROLL
    for (int i = 0; i < INPUT_COPIES; i++)
        inputs[i] = output_row(work, min(PRODUCER / 8 + 16 * i, work.count - 1));
    UNROLL
    for (int i = 0; i < INPUT_COPIES; i++)
        inputs[i] = inputs[i] / args.outputs_per_input * (args.cols / 8);
    UNROLL
    for (int i = 0; i < WEIGHT_COPIES; i++)
        weights[i] = row_vector(args, result_row(row_block, (PRODUCER + i * WARPGROUP) / ROW_VECTORS));
    WeightRow own = staged_row(args, work, row_block, PRODUCER);
    if (SCALE_BLOCK)
        prefetch(own.scales);
    u32 steps = args.cols / COLS;
    u32 width = row_bytes(is_second(PRODUCER), args.cols);
    u32 step_bytes = divide_up(width, steps);
    u32 prefetched = 0;
    // The shuffle keeps the assembler from working the address out again for every copy.
    u32 first_stage = shuffle(shared_address(&stages), 0);
    u32 input_slot = first_stage + swizzled(PRODUCER / 8, PRODUCER % 8);
    u32 weight_slot =
        first_stage + sizeof(stages.inputs) + PRODUCER / ROW_VECTORS * STRIDE + PRODUCER % ROW_VECTORS * 16;
    const uint4* input_columns = (const uint4*)args.input + PRODUCER % 8;
    // For even copies, and for odd ones.
    const uint4* matrices[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        matrices[i] =
            matrix_vectors(args, work, is_second(PRODUCER / ROW_VECTORS + i * (WARPGROUP / ROW_VECTORS) % 16));
    _Pragma("unroll 1")
    for (u32 step = 0; step < steps; step++, n++, input_columns += 8) {
        ring.await_empty(n);
        u32 to = weight_slot + n % STAGES * sizeof(stages.weights[0]);
        UNROLL
        for (int i = 0; i < WEIGHT_COPIES; i++)
            copy_to_address<true>(to + i * (WARPGROUP / ROW_VECTORS) * STRIDE,
                                  matrices[i % 2] + (step * ROW_VECTORS + PRODUCER % ROW_VECTORS) + weights[i]);
        to = input_slot + n % STAGES * sizeof(stages.inputs[0]);
        UNROLL
        for (int i = 0; i < INPUT_COPIES; i++) {
            // Up to there the last token repeats, which is cheaper than a condition for each copy.
            if ((i == 1 && !BLOCK_QUANT || i == 2 || i && i % 4 == 0) && 16 * i >= work.count)
                break;
            copy_to_address(to + 16 * i * 128, input_columns + inputs[i]);
        }
        ring.mark_copied(n);
        if (BLOCK_QUANT && step % 4 == 0) {
            // A step may read any part of a block of 256 columns.
            for (u32 end = min((step + 4) * step_bytes, width); prefetched < end + PREFETCH - 1; prefetched += PREFETCH)
                prefetch(own.bytes + min(prefetched, width - 1));
        }
    }
}

DEVICE void produce(const GemmArgs& args, Stages& stages, Pipeline& pipeline) {
    u32 raster = RASTER_ITEMS * row_blocks(args);
    u32 all_items = item_count(args);
    u32 n = 0;
    for (u32 turn = 0, index = blockIdx.x; index < all_items * row_blocks(args); turn++, index += gridDim.x) {
        u32 first_item = index / raster * RASTER_ITEMS;
        u32 items = min(RASTER_ITEMS, all_items - first_item);
        Work work = work_item(args, first_item + index % raster % items, args.item_tokens);
        u32 row_block = index % raster / items;

        u32 outputs[TOKENS / WARPGROUP];
        UNROLL
        for (int i = 0; i < TOKENS / WARPGROUP; i++)
            outputs[i] = output_row(work, min(PRODUCER + i * WARPGROUP, work.count - 1));
        pipeline.tile_ring.await_empty(turn);
        Tile& tile = pipeline.tiles[turn % 2];
        if (PRODUCER == 0) {
            tile.work = work;
            tile.row_block = row_block;
        }
        UNROLL
        for (int i = 0; i < TOKENS / WARPGROUP; i++)
            tile.outputs[PRODUCER + i * WARPGROUP] = outputs[i];
        pipeline.tile_ring.mark_stored(turn);
        produce_tile(args, work, row_block, n, stages, pipeline.step_ring);
    }
    commit_copies();
    await_copies<0>();
}

// A warp's 16 rows of one step, for each 16 columns and each term.
typedef u32 Operands[4 * TERMS][4];

// With BLOCK_QUANT, a lane decodes half of `row`.
DEVICE void decode_step(Operands& fragments, const GemmArgs& args, const WeightRow& row, u32 step, u8* staged) {
    u8* rows = staged + 16 * WARP * STRIDE;
#if BLOCK_QUANT
    u32 pairs[16];
    assume_global(row.bytes);
    group_pairs(is_second(LANE % 16), row, 2 * step + LANE / 16, args.cols, pairs);
    __syncwarp();
    UNROLL
    for (int i = 0; i < 16; i += 4)
        *(uint4*)(rows + LANE % 16 * STRIDE + LANE / 16 * 64 + 4 * i) =
            make_uint4(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    __syncwarp();
#endif
    UNROLL
    for (int k = 0; k < 4; k++) {
        if constexpr (WEIGHT_BYTES == 2 && TERMS == 1) {
            load_matrices(fragments[k], rows + LANE % 16 * STRIDE + LANE / 16 * 16 + 32 * k);
            continue;
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            const u8* pair =
                rows + (LANE / 4 + i % 2 * 8) * STRIDE + (16 * k + i / 2 * 8 + LANE % 4 * 2) * WEIGHT_BYTES;
            uint4 raw = {WEIGHT_BYTES == 1 ? *(const unsigned short*)pair : *(const u32*)pair,
                         WEIGHT_BYTES == 4 ? ((const u32*)pair)[1] : 0};
            u32 terms[TERMS];
            weight_pair(raw, 0, terms);
            UNROLL
            for (int term = 0; term < TERMS; term++)
                fragments[k * TERMS + term][i] = terms[term];
        }
    }
}

// Adds up a tile of no more than N tokens.
template <int N>
DEVICE void multiply_tile(float (*sums)[4], Scales& scales, const GemmArgs& args, const WeightRow& row, u32& n,
                          Stages& stages, Ring<STAGES>& ring) {
    u32 steps = args.cols / COLS;
    Operands operands[2];
    auto prepare = [&](Operands& into, u32 step) {
        if (!BLOCK_QUANT)
            ring.await_full(n + step);
        decode_step(into, args, row, step, stages.weights[BLOCK_QUANT ? 0 : (n + step) % STAGES]);
    };
    auto enter_scale_block = [&](u32 step) {
        static_assert(SCALE_BLOCK == 0 || SCALE_BLOCK == 2 * COLS);
        if (SCALE_BLOCK) {
            float ratios[2];
            advance_scales(scales, ratios, step * COLS, args.cols);
            rescale<N / 8>(sums, ratios);
        }
        pin_all<N / 8>(sums);
    };
    auto start = [&](Operands& weights, u32 step) {
        if (BLOCK_QUANT)
            ring.await_full(n + step);
        // The barrier alone orders cp.async before WGMMA, as in the mainloops of NVIDIA's CUTLASS.
        u64 inputs = describe(stages.inputs[(n + step) % STAGES]);
        pin_all<4 * TERMS>(weights);
        begin_wgmma();
        UNROLL
        for (int i = 0; i < 4 * TERMS; i++)
            wgmma<N>(sums, weights[i], advanced(inputs, i / TERMS * 32));
        commit_wgmma();
    };
    auto finish = [&](u32 step) {
        await_wgmma<0>();
        pin_all<N / 8>(sums);
        ring.release(n + step);
    };

    prepare(operands[0], 0);
    // No WGMMA may be pending at the end of a turn, or the assembler makes them all wait for each other.
    _Pragma("unroll 1")
    for (u32 step = 0; step + 1 < steps; step += 2) {
        enter_scale_block(step);
        start(operands[0], step);
        prepare(operands[1], step + 1);
        start(operands[1], step + 1);
        await_wgmma<1>();
        ring.release(n + step);
        if (step + 2 < steps)
            prepare(operands[0], step + 2);
        finish(step + 1);
    }
    if (steps % 2) {
        enter_scale_block(steps - 1);
        start(operands[0], steps - 1);
        finish(steps - 1);
    }
    n += steps;
}

DEVICE void consume(const GemmArgs& args, Stages& stages, Pipeline& pipeline) {
    u32 tiles = shuffle(item_count(args), 0) * row_blocks(args);
    u32 n = 0;
    for (u32 turn = 0, index = blockIdx.x; index < tiles; turn++, index += gridDim.x) {
        pipeline.tile_ring.await_full(turn);
        const Tile& tile = pipeline.tiles[turn % 2];
        auto row_at = [&](u32 in_warp) { return staged_row(args, tile.work, tile.row_block, 16 * WARP + in_warp); };
        Scales scales = first_scales(row_at(0), row_at(8));
        WeightRow row = row_at(LANE % 16);
        u32 tokens = shuffle(tile.work.count, 0);
        float sums[1][TOKENS / 8][4] = {};
        if (!BLOCK_QUANT && tokens <= 16)
            multiply_tile<16>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        else if (!BLOCK_QUANT && tokens <= 32)
            multiply_tile<32>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        else if (tokens <= 64)
            multiply_tile<64>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        else if (tokens <= 128)
            multiply_tile<128>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        else if (tokens <= 192)
            multiply_tile<192>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        else
            multiply_tile<256>(sums[0], scales, args, row, n, stages, pipeline.step_ring);
        emit_tiles(args, tile.work, sums, scales, tile.outputs, tokens,
                   result_row(tile.row_block, 16 * WARP + LANE / 4));
        pipeline.tile_ring.release(turn);
    }
}

KERNEL(gemm_wgmma, THREADS, 1, GemmArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ Pipeline pipeline;
    Stages& stages = *(Stages*)first_panel(shared);
    if (threadIdx.x == 0) {
        pipeline.step_ring.init();
        pipeline.tile_ring.init();
    }
    __syncthreads();
    before_list(args);
    before_input(args);
    if (threadIdx.x >= CONSUMER_THREADS) {
        lower_registers<72>();
        produce(args, stages, pipeline);
    } else {
        raise_registers<216>();
        consume(args, stages, pipeline);
        before_exit(args);
    }
}
