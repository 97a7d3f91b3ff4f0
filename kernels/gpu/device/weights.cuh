// A weight format is one file in formats/, which defines:
//   WEIGHT_BYTES, SCALE_BLOCK  the size of a weight, and the side of a block that shares a scale (0 for none)
//   weight_value(row, col)     one weight, before its scale
//   weight_pair(raw, i, out)   weights 2i and 2i + 1 of 16 bytes, as a sum of TERMS bf16 pairs, before their scale
#include FORMAT

constexpr int SCALE_STEP = SCALE_BLOCK ? SCALE_BLOCK : 1;

// One row of a matrix.
struct WeightRow {
    const u8* bytes;
    const float* scales;
};

DEVICE WeightRow weight_row(const u8* matrix, const float* scales, u32 row, u32 cols) {
    return {matrix + (u64)row * cols * WEIGHT_BYTES, scales + row / SCALE_STEP * divide_up(cols, SCALE_STEP)};
}
DEVICE float scale_at(const WeightRow& row, u32 col) { return SCALE_BLOCK ? row.scales[col / SCALE_STEP] : 1.0f; }
DEVICE float weight_at(const WeightRow& row, u32 col) { return weight_value(row.bytes, col) * scale_at(row, col); }

#ifdef TENSOR_CORES
// A product may visit its columns in any order, so a lane takes 16 consecutive bytes of a row as they lie in memory,
// and the same columns of the input. These are its share of STEPS multiplications.
constexpr int VECTOR_COLS = 16 / WEIGHT_BYTES, STEPS = VECTOR_COLS / 4;

DEVICE void weight_fragments(const uint4& upper, const uint4& lower, int step, u32 (&fragments)[TERMS][4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        u32 terms[TERMS];
        weight_pair(i % 2 ? lower : upper, 2 * step + i / 2, terms);
        UNROLL for (int term = 0; term < TERMS; term++) fragments[term][i] = terms[term];
    }
}
#endif
