// BF16 weights.

constexpr int TERMS = 1;
constexpr int SCALE_BLOCK = 0;

DEVICE float weight_value(const u8* row, u32 col) {
    return bf16_value(((const bf16*)row)[col]);
}

#ifdef TENSOR_CORES
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    terms[0] = word(raw, pair);
}
#endif

#include "quant/elements.cuh"
