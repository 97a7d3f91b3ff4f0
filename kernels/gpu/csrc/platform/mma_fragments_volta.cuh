// The fragments of mma_fragments.cuh on Volta, whose MMA is four products of 8 × 4 by 4 × 8, one for each quad pair.
// Bit 3 of a lane picks its quad pair's eight rows of the 16 × 16 result, and bit 2 its eight columns. They are dealt
// out so that a lane's results have the same pattern as on later cards, which spares kernels a second layout.
#define FRAGMENT_ROW (LANE % 2 + LANE / 8 * 2)
#define FRAGMENT_COLUMN (LANE & 6)
constexpr int ROW_LANE_STEP = 2;

// A whole row of the left operand, or a whole column of the right one.
struct Fragment {
    u32 pairs[8];
};

DEVICE Fragment load_fragment(const u8* row) {
    uint4 low = ((const uint4*)row)[0];
    uint4 high = ((const uint4*)row)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}
DEVICE Fragment load_left(const u8* tile, int stride) {
    return load_fragment(tile + (FRAGMENT_ROW + LANE / 2 % 2 * 8) * stride);
}
DEVICE Fragment load_right(const u8* tile, int stride) {
    return load_fragment(tile + (LANE % 8 + LANE / 16 * 8) * stride);
}

DEVICE void multiply(float (*out)[4], const Fragment& a, const Fragment& b) {
    UNROLL
    for (int k = 0; k < 8; k += 2)
        quad_pair_mma<false>(out[0], out[1], a.pairs[k], a.pairs[k + 1], b.pairs[k], b.pairs[k + 1]);
}

DEVICE void multiply_by_columns(float (*out)[4], const Fragment& a, const u8* tile, int stride) {
    UNROLL
    for (int k = 0; k < 4; k++) {
        uint2 b = *(const uint2*)(tile + (4 * k + LANE % 4) * stride + LANE / 16 * 16 + LANE / 4 % 2 * 8);
        quad_pair_mma<true>(out[0], out[1], a.pairs[2 * k], a.pairs[2 * k + 1], b.x, b.y);
    }
}

// A lane gathers one of its two rows from the four lanes that share them.
DEVICE Fragment as_left(const float (*in)[4]) {
    bool takes_lower = LANE & 2;
    bool is_right = LANE & 4;
    Fragment a;
    UNROLL
    for (int half = 0; half < 2; half++) {
        u32 upper = pack_fragment(in[half][0], in[half][1]);
        u32 lower = pack_fragment(in[half][2], in[half][3]);
        u32 traded = shuffle_xor(takes_lower ? upper : lower, 2);
        u32 near[2] = {takes_lower ? traded : upper, takes_lower ? lower : traded};
        UNROLL
        for (int i = 0; i < 2; i++) {
            u32 far = shuffle_xor(near[i], 4);
            a.pairs[4 * half + i] = is_right ? far : near[i];
            a.pairs[4 * half + 2 + i] = is_right ? near[i] : far;
        }
    }
    return a;
}
