// MMA fragments, loaded by ldmatrix from 16 × 16 tiles in shared memory. They are f16 if F16_FRAGMENTS is true, and
// else bf16. `stride` is in bytes.

DEVICE u32 pack_fragment(float low, float high) {
    return F16_FRAGMENTS ? pack_f16(low, high) : pack_bf16(low, high);
}

DEVICE void load_a(u32 (&a)[4], const u8* tile, int stride) {
    load_matrices(a, tile + LANE % 16 * stride + LANE / 16 * 16);
}

// out[0] and out[1] += a · tileᵀ: the tile's rows are the results' columns.
DEVICE void multiply_by_rows(float (*out)[4], const u32 (&a)[4], const u8* tile, int stride) {
    u32 b[4];
    load_matrices(b, tile + (LANE % 8 + LANE / 16 * 8) * stride + LANE / 8 % 2 * 16);
    mma<F16_FRAGMENTS>(out[0], a, b[0], b[1]);
    mma<F16_FRAGMENTS>(out[1], a, b[2], b[3]);
}

// out[0] and out[1] += a · tile.
DEVICE void multiply_by_columns(float (*out)[4], const u32 (&a)[4], const u8* tile, int stride) {
    u32 b[4];
    load_matrices_transposed(b, tile + LANE % 16 * stride + LANE / 16 * 16);
    mma<F16_FRAGMENTS>(out[0], a, b[0], b[1]);
    mma<F16_FRAGMENTS>(out[1], a, b[2], b[3]);
}

// Turns the results in[0] and in[1] into a left operand.
DEVICE void as_a(u32 (&a)[4], const float (*in)[4]) {
    UNROLL
    for (int i = 0; i < 4; i++)
        a[i] = pack_fragment(in[i / 2][i % 2 * 2], in[i / 2][i % 2 * 2 + 1]);
}
