// FP8 (E4M3) dequantization.
constexpr int TERMS = 1;

DEVICE float weight_value(const u8* row, u32 col) {
    return e4m3_value(row[col]);
}

#ifdef TENSOR_CORES
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
    constexpr u32 MINUS_ZEROS = 0x80008000;
    terms[0] = fma_bf16x2(widen_bytes(word(raw, pair / 2), pair % 2) << 4 & 0x87f087f0, TWO_TO_THE_120, MINUS_ZEROS);
}
#endif

#include "quant/elements.cuh"
