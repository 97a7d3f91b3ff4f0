// What the matrix product kernels share. With GLU, each computes silu(first · x) · (second · x).
#include "weights.cuh"

// This block's weights and tokens: an entry of the list, or the next `tokens` rows of a dense product.
DEVICE Work find_work(const ProductArgs& args, u32 tokens) {
    if (args.list) return args.list[blockIdx.y];
    Work work = args.dense;
    work.first = blockIdx.y * tokens;
    work.count = min(tokens, work.count - work.first);
    return work;
}

// The output row of a work item's i-th token.
DEVICE u32 output_row(const Work& work, u32 i) { return work.pairs ? work.pairs[work.first + i] : work.first + i; }

DEVICE const bf16* input_of(const ProductArgs& args, u32 output_row) {
    return args.input + (u64)(output_row / args.outputs_per_input) * args.cols;
}

DEVICE WeightRow row_of(const ProductArgs& args, const Work& work, bool second, u32 row) {
    return weight_row(work.weights + (second ? args.second_offset : args.first_offset),
                      work.scales + (second ? args.second_scales : args.first_scales), min(row, args.rows - 1), args.cols);
}

// On a cache miss, each block brings the rows that it is about to use from host memory into the expert's slot.
DEVICE void pull_rows(const ProductArgs& args, const Work& work, u32 first_row, u32 rows) {
    if (!work.source) return;
    u64 width = (u64)args.cols * WEIGHT_BYTES, bytes = min(rows, args.rows - first_row) * width;
    for (int second = 0; second <= GLU; second++) {
        u64 offset = (second ? args.second_offset : args.first_offset) + first_row * width;
        copy_bytes(work.weights + offset, work.source + offset, bytes, threadIdx.x, blockDim.x);
    }
    __syncthreads();
    if (args.pulls_ended && threadIdx.x == 0) atomicMax(args.pulls_ended, nanoseconds());
}

// Orders a product against the kernel before it, in three places: before reading the list, before reading the input,
// and at the end. See `Order`.
DEVICE void before_list(const ProductArgs& args) {
    if (args.order == ORDER_AFTER) await_previous();
    if (args.order != ORDER_WEIGHTS_EARLY) admit_next();
}
DEVICE void before_input(const ProductArgs& args) {
    if (args.order == ORDER_WEIGHTS_EARLY) begin();
}
DEVICE void before_exit(const ProductArgs& args) {
    if (args.order == ORDER_BESIDE) await_previous();
}

DEVICE float finish(const ProductArgs& args, u32 row, float sum) {
    return (args.bias ? sum + args.bias[row] : sum) * args.scale;
}

DEVICE void emit(const ProductArgs& args, u32 output_row, u32 row, float sum) {
    if (row >= args.rows) return;
    u64 index = (u64)output_row * args.out_stride + row;
    float value = finish(args, row, sum);
    if (args.store == STORE_BF16) ((bf16*)args.out)[index] = to_bf16(value);
    else if (args.store == STORE_ADD) atomicAdd((float*)args.out + index, value);
    else ((float*)args.out)[index] = value;
}
