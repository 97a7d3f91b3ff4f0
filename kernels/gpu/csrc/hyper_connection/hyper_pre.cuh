// Hyper-connection pre for few tokens, fused with the post before it. It is a split-K GEMV and a second GEMV, which
// each fill the device: hyper_pre_down.cu and hyper_pre_up.cu.
//
// The first matmul is linear in each stream, so it is taken before the streams' sizes are known. Each stream is cut
// into SLICES, and each slice of a token leaves a record: its part of the first matmul and of the gates' matmuls, its
// sum of squares, and the gate with which the last block's result joins its stream. The second kernel adds the records
// up in a fixed order. A row of the grid's third side takes eight tokens, which do not affect each other.
#define TENSOR_CORES
#define GLU 0
#define TILES 1
#define VECTOR 4
#include "platform/vector.cuh"
#include "quant/weights.cuh"

#if BLOCK_QUANT
#include "gemm/gemv_block_quant.cuh"
#else
#include "gemm/gemv_elements.cuh"
#endif

// Loads of BUNCH tokens are issued together. PADDING keeps neighbouring tokens' inputs on different banks.
constexpr u32 THREADS = 32 * WARPS;
constexpr u32 TOKENS = 8;
constexpr u32 BUNCH = 4;
constexpr u32 PADDING = 32;

DEVICE u32 first_token() {
    return blockIdx.z * TOKENS;
}
DEVICE u32 token_count(const HyperPreArgs& args) {
    return min(TOKENS, args.tokens - first_token());
}
// The row of the block's i-th token. Past the last token, it repeats.
DEVICE u32 row_at(const HyperPreArgs& args, u32 i) {
    return min(first_token() + i, args.tokens - 1);
}

DEVICE float* record_of(const HyperPreArgs& args, u32 row, u32 slice) {
    return args.records + ((u64)row * STREAMS * SLICES + slice) * (args.rank + STREAMS + 2);
}
DEVICE u32 squares_field(const HyperPreArgs& args) {
    return args.rank + STREAMS;
}
DEVICE u32 gate_field(const HyperPreArgs& args) {
    return args.rank + STREAMS + 1;
}

// A warp's share of 16 rows of a matrix: every `step`-th span from `start` to `end`. The first is loaded at once.
struct Share {
    WeightRow rows[2];
    Span span;
    u32 start, step, end;
};

DEVICE void load_share(Share& share, const u8* matrix, const float* scales, u32 row, u32 cols, u32 start, u32 step,
                       u32 end) {
    UNROLL
    for (int r = 0; r < 2; r++)
        share.rows[r] = weight_row(false, matrix, scales, row + LANE / 4 + 8 * r, cols);
    share.start = start;
    share.step = step;
    share.end = end;
    load_span(share.span, share.rows, start, end);
}

// Leaves the warp's sums in `sums[token][row]`. `input` is indexed by column, and is that of the token LANE / 4.
DEVICE void multiply_share(Share& share, const bf16* input, float (&sums)[TOKENS][16]) {
    const bf16* inputs[1] = {input};
    float found[1][4] = {};
    for (u32 start = share.start; start < share.end;) {
        multiply_span(found, share.span, inputs, start, share.end);
        start += share.step * SPAN;
        if (start < share.end)
            load_span(share.span, share.rows, start, share.end);
    }
    UNROLL
    for (int i = 0; i < 4; i++)
        sums[LANE % 4 * 2 + i % 2][LANE / 4 + i / 2 * 8] = found[0][i];
}
