// F16 weights.

#include "quant/split.cuh"
constexpr int TERMS = 2;
constexpr int SCALE_BLOCK = 0;

DEVICE float weight_value(const u8* row, u32 col) {
    return half_value(((const unsigned short*)row)[col]);
}

#ifdef TENSOR_CORES
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    split_pair(half_value(word(raw, pair) & 0xffff), half_value(word(raw, pair) >> 16), terms);
}
#endif

#include "quant/elements.cuh"
