// What the GEMM and GEMV kernels share: the work list of a grouped GEMM (MUL_MAT_ID), the epilogue, the H2D fetch of
// a missed expert, and PDL. With GLU, each computes activate(first · x, second · x).
#include "quant/weights.cuh"

// An entry of the list, or a run of `tokens` rows of a dense GEMM.
DEVICE Work work_item(const GemmArgs& args, u32 index, u32 tokens) {
    if (args.list)
        return args.list[index];
    Work work = args.dense;
    work.first = index * tokens;
    work.count = min(tokens, work.count - work.first);
    return work;
}

// This block's weights and tokens.
DEVICE Work find_work(const GemmArgs& args, u32 tokens) {
    return work_item(args, blockIdx.y, tokens);
}

// The output row of a work item's i-th token.
DEVICE u32 output_row(const Work& work, u32 i) {
    return work.pairs ? work.pairs[work.first + i] : work.first + i;
}

DEVICE const bf16* input_of(const GemmArgs& args, u32 output_row) {
    return args.input + (u64)(output_row / args.outputs_per_input) * args.cols;
}

// A field of the place of one of the two matrices.
#define PART(second, field) ((second) ? args.second.field : args.first.field)

DEVICE const float* floats_at(const Work& work, u64 offset) {
    return (const float*)((u64)work.scales + offset);
}

DEVICE WeightRow row_of(const GemmArgs& args, const Work& work, bool second, u32 row) {
    return weight_row(second, work.weights + PART(second, weights), floats_at(work, PART(second, scales)),
                      min(row, args.rows - 1), args.cols);
}

// A row's own scale and bias.
struct Affine {
    float scale, bias;
    float operator()(float sum) const {
        return fmaf(sum, scale, bias);
    }
};

DEVICE float scale_of(const GemmArgs& args, const Work& work, bool second, u32 row) {
    return row_scale(second, floats_at(work, PART(second, scales)), min(row, args.rows - 1));
}
DEVICE float bias_of(const GemmArgs& args, const Work& work, bool second, u32 row) {
    return args.biased ? floats_at(work, PART(second, bias))[min(row, args.rows - 1)] : 0.0f;
}
DEVICE Affine affine_of(const GemmArgs& args, const Work& work, bool second, u32 row) {
    return {scale_of(args, work, second, row), bias_of(args, work, second, row)};
}

// SiLU has no limit and no shift, and only GELU has a cubic term. The comparisons let NaN through.
DEVICE float activate(const GemmArgs& args, float gate, float up) {
    gate = gate > args.limit ? args.limit : gate;
    up = up > args.limit ? args.limit : up < -args.limit ? -args.limit : up;
    return gate * sigmoid(fmaf(args.cubic * gate, gate, args.alpha) * gate) * (up + args.shift);
}

// The same for the one matrix of a GEMM without GLU.
DEVICE float activate(const GemmArgs& args, float up) {
    return GLU || !args.squared_relu ? up : up < 0 ? 0.0f : up * up;
}

// The H2D fetch: on a cache miss, each block brings the rows that it is about to use from host memory into the expert's
// slot.
DEVICE void fetch_missed_rows(const GemmArgs& args, const Work& work, u32 first_row, u32 rows) {
    if (!work.source)
        return;
    for (int second = 0; second <= GLU; second++) {
        // Widened to whole vectors, which stay within the matrix's padding. A neighbour writes the same bytes there.
        u64 width = row_bytes(second, args.cols);
        u64 start = first_row * width / 16 * 16;
        u64 end = (min(first_row + rows, args.rows) * width + 15) / 16 * 16;
        u64 offset = PART(second, weights) + start;
        copy_bytes(work.weights + offset, work.source + offset, end - start, threadIdx.x, blockDim.x);
    }
    __syncthreads();
}

// Called as a block ends its part of a work item, for the cost model that splits misses between PCIe and the CPU.
DEVICE void time_fetched_expert(const GemmArgs& args, const Work& work, bool leads = threadIdx.x == 0) {
    if (work.source && args.fetches_ended && leads)
        atomicMax(args.fetches_ended, nanoseconds());
}

// PDL orders a GEMM against the kernel before it, in three places: before reading the list, before reading the input,
// and at the end. See `Order`.
DEVICE void before_list(const GemmArgs& args) {
    if (args.pdl == PDL_WAIT_FIRST)
        pdl_wait();
    if (args.pdl != PDL_PREFETCH_WEIGHTS)
        pdl_launch_dependents();
}
DEVICE void before_input(const GemmArgs& args) {
    if (args.pdl == PDL_PREFETCH_WEIGHTS)
        pdl_begin();
}
// For a block with no work. The first keeps the grid's end behind that of the kernel before it, and the others leave
// their places to blocks that have weights to load.
DEVICE void exit_unused() {
    if (blockIdx.x + blockIdx.y == 0)
        pdl_wait();
}
DEVICE void before_exit(const GemmArgs& args) {
    if (args.pdl == PDL_INDEPENDENT)
        pdl_wait();
}

DEVICE void emit_activated(const GemmArgs& args, u32 output_row, u32 row, float sum) {
    if (row >= args.rows)
        return;
    u64 index = (u64)output_row * args.out_stride + row;
    float value = sum * args.scale;
    if (args.store == STORE_BF16)
        ((bf16*)args.out)[index] = to_bf16(value);
    else if (args.store == STORE_ADD)
        atomicAdd((float*)args.out + index, value);
    else
        ((float*)args.out)[index] = value;
}

DEVICE void emit(const GemmArgs& args, u32 output_row, u32 row, float sum) {
    emit_activated(args, output_row, row, activate(args, sum));
}

// The two results that a lane has of a token in an MMA tile: those of `row` and `row + 8`, or a gate and its value.
DEVICE void emit_rows(const GemmArgs& args, u32 output_row, u32 row, float upper, float lower) {
    emit(args, output_row, row, GLU ? activate(args, upper, lower) : upper);
    if (!GLU)
        emit(args, output_row, row + 8, lower);
}
