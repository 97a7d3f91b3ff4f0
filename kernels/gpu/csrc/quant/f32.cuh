// F32 weights.

#include "quant/split.cuh"
constexpr int TERMS = 2;
constexpr int SCALE_BLOCK = 0;

DEVICE float weight_value(const u8* row, u32 col) {
    return ((const float*)row)[col];
}

#ifdef TENSOR_CORES
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    split_pair(__uint_as_float(word(raw, 2 * pair)), __uint_as_float(word(raw, 2 * pair + 1)), terms);
}
#endif

#include "quant/elements.cuh"
