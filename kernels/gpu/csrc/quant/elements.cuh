// Element-wise weight formats. Ends a format whose weights can be read one by one. It has defined:
//   SCALE_BLOCK                the side of a square of weights that share a scale, or 0
//   weight_value(row, col)     one weight, before its scale
//   weight_pair(raw, i, out)   weights 2i and 2i + 1 of 16 bytes, as a sum of TERMS bf16 pairs, before their scale
constexpr int WEIGHT_BYTES = BLOCK_BYTES;

DEVICE float weight_at(const WeightRow& row, u32 col) {
    return weight_value(row.bytes, col) * (SCALE_BLOCK ? row.scales[col / (SCALE_BLOCK + !SCALE_BLOCK)] : 1.0f);
}

// Past the end of the row, the last weight repeats.
DEVICE void read_group(const WeightRow& row, u32 group, u32 cols, float (&out)[32]) {
    UNROLL
    for (int i = 0; i < 32; i++)
        out[i] = weight_at(row, min(32 * group + i, cols - 1));
}

#include "quant/round_group.cuh"
