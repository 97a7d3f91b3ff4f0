// MMA fragments of 16 × 16 tiles in shared memory. They are f16 if F16_FRAGMENTS is true, and else bf16. `stride` is in
// bytes. An MMA has two results of 16 × 8. Of each, a lane holds rows FRAGMENT_ROW and FRAGMENT_ROW + 8, and in them
// columns FRAGMENT_COLUMN and FRAGMENT_COLUMN + 1.

DEVICE u32 pack_fragment(float low, float high) {
    return F16_FRAGMENTS ? pack_f16(low, high) : pack_bf16(low, high);
}

#if VOLTA
#include "platform/mma_fragments_volta.cuh"
#else
#define FRAGMENT_ROW (LANE / 4)
#define FRAGMENT_COLUMN (LANE % 4 * 2)
// The four lanes that share a row are this far apart.
constexpr int ROW_LANE_STEP = 1;

struct Fragment {
    u32 pairs[4];
};

DEVICE Fragment load_left(const u8* tile, int stride) {
    Fragment a;
    load_matrices(a.pairs, tile + LANE % 16 * stride + LANE / 16 * 16);
    return a;
}

// The tile's rows become the product's columns.
DEVICE Fragment load_right(const u8* tile, int stride) {
    Fragment b;
    load_matrices(b.pairs, tile + (LANE % 8 + LANE / 16 * 8) * stride + LANE / 8 % 2 * 16);
    return b;
}

// out[0] and out[1] += a · b.
DEVICE void multiply(float (*out)[4], const Fragment& a, const Fragment& b) {
    mma<F16_FRAGMENTS>(out[0], a.pairs, b.pairs[0], b.pairs[1]);
    mma<F16_FRAGMENTS>(out[1], a.pairs, b.pairs[2], b.pairs[3]);
}

// out[0] and out[1] += a · tile.
DEVICE void multiply_by_columns(float (*out)[4], const Fragment& a, const u8* tile, int stride) {
    Fragment b;
    load_matrices_transposed(b.pairs, tile + LANE % 16 * stride + LANE / 16 * 16);
    multiply(out, a, b);
}

// Turns the results in[0] and in[1] into a left operand.
DEVICE Fragment as_left(const float (*in)[4]) {
    Fragment a;
    UNROLL
    for (int i = 0; i < 4; i++)
        a.pairs[i] = pack_fragment(in[i / 2][i % 2 * 2], in[i / 2][i % 2 * 2 + 1]);
    return a;
}
#endif

// out[0] and out[1] += a · tileᵀ.
DEVICE void multiply_by_rows(float (*out)[4], const Fragment& a, const u8* tile, int stride) {
    multiply(out, a, load_right(tile, stride));
}

// Reductions over the lanes that share a row.
DEVICE float row_max(float value) {
    value = fmaxf(value, shuffle_xor(value, ROW_LANE_STEP));
    return fmaxf(value, shuffle_xor(value, 2 * ROW_LANE_STEP));
}
DEVICE float row_sum(float value) {
    value += shuffle_xor(value, 2 * ROW_LANE_STEP);
    return value + shuffle_xor(value, ROW_LANE_STEP);
}
