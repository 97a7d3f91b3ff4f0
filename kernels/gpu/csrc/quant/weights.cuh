// Weight dequantization. A weight format is one file in quant/, of one of two kinds: see quant/elements.cuh and
// quant/blocks.cuh. The host puts a matmul's two formats in the namespaces first_format and second_format, each with
// its BLOCK_COLS, BLOCK_BYTES and ROW_SCALE (the rows that share a scale of whole rows, or 0).

// One row of a matrix, with its row of block scales.
struct WeightRow {
    const u8* bytes;
    const float* scales;
};

#include FORMATS

// A constant of one of the two formats.
#define OF_FORMAT(second, name) ((second) ? second_format::name : first_format::name)

DEVICE u64 row_bytes(bool second, u32 cols) {
    return (u64)(cols / OF_FORMAT(second, BLOCK_COLS)) * OF_FORMAT(second, BLOCK_BYTES);
}

DEVICE WeightRow weight_row(bool second, const u8* matrix, const float* scales, u32 row, u32 cols) {
    u32 side = OF_FORMAT(second, SCALE_BLOCK);
    return {matrix + row * row_bytes(second, cols), side ? scales + row / side * divide_up(cols, side) : scales};
}

// What a row's sum must still be multiplied by.
DEVICE float row_scale(bool second, const float* scales, u32 row) {
    u32 rows = OF_FORMAT(second, ROW_SCALE);
    return rows ? scales[row / rows] : 1.0f;
}

#if BLOCK_QUANT
// Block formats, and matmuls of two different formats, are read in groups of 32 columns. Tensor cores get them as bf16.
constexpr int WEIGHT_BYTES = 2;
constexpr int TERMS = 1;
constexpr int SCALE_BLOCK = 0;
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    terms[0] = word(raw, pair);
}

DEVICE void group_values(bool second, const WeightRow& row, u32 group, u32 cols, float (&out)[32]) {
    if (MIXED && second)
        second_format::read_group(row, group, cols, out);
    else
        first_format::read_group(row, group, cols, out);
}

DEVICE void group_pairs(bool second, const WeightRow& row, u32 group, u32 cols, u32 (&pairs)[16]) {
    if (MIXED && second)
        second_format::read_pairs(row, group, cols, pairs);
    else
        first_format::read_pairs(row, group, cols, pairs);
}

// The 64 columns from 64 · index on.
DEVICE void packed_weights(bool second, const WeightRow& row, u32 index, u32 cols, u32 (&pairs)[32]) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        u32 group[16];
        group_pairs(second, row, 2 * index + half, cols, group);
        UNROLL
        for (int i = 0; i < 16; i++)
            pairs[16 * half + i] = group[i];
    }
}
#else
using namespace first_format;
#endif

constexpr int SCALE_STEP = SCALE_BLOCK ? SCALE_BLOCK : 1;
DEVICE float scale_at(const WeightRow& row, u32 col) {
    return SCALE_BLOCK ? row.scales[col / SCALE_STEP] : 1.0f;
}

#ifdef TENSOR_CORES
// A matmul may visit its columns in any order, so a lane takes 16 consecutive bytes of a row as they lie in memory, and
// the same columns of the input. These are its share of STEPS multiplications.
constexpr int VECTOR_COLS = 16 / WEIGHT_BYTES;
constexpr int STEPS = VECTOR_COLS / 4;

DEVICE void weight_fragments(const uint4& upper, const uint4& lower, int step, u32 (&fragments)[TERMS][4]) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        u32 terms[TERMS];
        weight_pair(i % 2 ? lower : upper, 2 * step + i / 2, terms);
        UNROLL
        for (int term = 0; term < TERMS; term++)
            fragments[term][i] = terms[term];
    }
}
#endif
