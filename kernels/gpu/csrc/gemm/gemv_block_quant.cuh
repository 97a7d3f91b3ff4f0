// The GEMV's main loop for block-quantized weights.

// A lane's 64 of SPAN columns of two rows. They are decoded as they are loaded, while the input is still being made.
constexpr int SPAN = 256;

struct Span {
    u32 pairs[2][32];
};

// Past the end of the row, a lane repeats the last columns, and meets them with zeros.
DEVICE void load_span(Span& span, const WeightRow (&rows)[2], u32 start, u32 cols) {
    UNROLL
    for (int r = 0; r < 2; r++)
        packed_weights(GLU && r, rows[r], min(start / 64 + LANE % 4, cols / 64 - 1), cols, span.pairs[r]);
}

DEVICE void multiply_span(float (&sums)[TILES][4], const Span& span, const bf16* const (&inputs)[TILES], u32 start,
                          u32 cols) {
    u32 col = start + LANE % 4 * 64;
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
        // Two sums halve the chain of multiplications that wait for each other.
        float other[4] = {};
        UNROLL
        for (int v = 0; v < 8; v++) {
            uint4 x = col < cols ? ((const uint4*)(inputs[tile] + col))[v] : make_uint4(0, 0, 0, 0);
            const u32* upper = span.pairs[0] + 4 * v;
            const u32* lower = span.pairs[1] + 4 * v;
            u32 first[4] = {upper[0], lower[0], upper[1], lower[1]};
            u32 second[4] = {upper[2], lower[2], upper[3], lower[3]};
            mma(sums[tile], first, x.x, x.y);
            mma(other, second, x.z, x.w);
        }
        UNROLL
        for (int i = 0; i < 4; i++)
            sums[tile][i] += other[i];
    }
}
