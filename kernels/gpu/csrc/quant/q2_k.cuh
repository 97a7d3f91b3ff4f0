// Q2_K dequantization. A 4-bit scale and offset for each 16 weights, 64 bytes of codes, and two f16 factors.
#include "quant/codes.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 codes[8];
    load_words<4>(codes, block + 16 + group % 8 / 4 * 32);
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 factors = block[group % 8 * 2 + i / 4];
        float scale = half_at(block + 80) * (factors & 15);
        float offset = -half_at(block + 82) * (factors >> 4);
        scale_codes<true>(out, i, byte_fields<2>(codes[i], group % 4 * 2), Offset{scale, offset});
    }
}
