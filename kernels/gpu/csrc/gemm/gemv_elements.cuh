// The GEMV's main loop for float and FP8 weights.

// A lane's share of SPAN columns of two rows, as they lie in memory. Each two vectors lie in one block of scales.
constexpr int VECTORS = 4;
constexpr int SPAN = VECTORS * 4 * VECTOR_COLS;

struct Span {
    uint4 raw[VECTORS][2];
    float scales[VECTORS / 2][2];
};

// Where a lane's v-th vector starts. Past the end of the row it repeats the last one, to be zeroed: a branch here would
// keep the loads from being issued together.
DEVICE u32 column_of(u32 start, int v, u32 cols) {
    return min(start + v * 4 * VECTOR_COLS, cols - 4 * VECTOR_COLS) + LANE % 4 * VECTOR_COLS;
}

DEVICE void load_span(Span& span, const WeightRow (&rows)[2], u32 start, u32 cols) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        UNROLL
        for (int r = 0; r < 2; r++) {
            span.raw[v][r] = load_streaming(rows[r].bytes + column_of(start, v, cols) * WEIGHT_BYTES);
            if (v % 2 == 0)
                span.scales[v / 2][r] = scale_at(rows[r], column_of(start, v, cols));
        }
    }
}

DEVICE void load_input(u32 (&x)[2 * STEPS], const bf16* from) {
    if (STEPS == 1) {
        uint2 pair = *(const uint2*)from;
        x[0] = pair.x;
        x[1] = pair.y;
    }
    UNROLL
    for (int i = 0; i < STEPS / 2; i++) {
        uint4 quad = ((const uint4*)from)[i];
        UNROLL
        for (int j = 0; j < 4; j++)
            x[(4 * i + j) % (2 * STEPS)] = word(quad, j);
    }
}

DEVICE void multiply_span(float (&sums)[TILES][4], const Span& span, const bf16* const (&inputs)[TILES], u32 start,
                          u32 cols) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        u32 x[TILES][2 * STEPS];
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            load_input(x[tile], inputs[tile] + column_of(start, v, cols));
        float part[TILES][4] = {};
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            u32 fragments[TERMS][4];
            weight_fragments(span.raw[v][0], span.raw[v][1], step, fragments);
            UNROLL
            for (int tile = 0; tile < TILES; tile++) {
                UNROLL
                for (int term = 0; term < TERMS; term++)
                    mma(part[tile], fragments[term], x[tile][2 * step], x[tile][2 * step + 1]);
            }
        }
        UNROLL
        for (int r = 0; r < 2; r++) {
            float scale = start + v * 4 * VECTOR_COLS < cols ? span.scales[v / 2][r] : 0.0f;
            UNROLL
            for (int i = 0; i < 2 * TILES; i++)
                sums[i / 2][2 * r + i % 2] = fmaf(part[i / 2][2 * r + i % 2], scale, sums[i / 2][2 * r + i % 2]);
        }
    }
}
