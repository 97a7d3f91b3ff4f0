// Q6_K dequantization. 128 bytes of low nibbles, 64 bytes of top bits, a signed scale for each 16 weights, and an f16
// factor.
#include "quant/codes.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 low[8], high[8];
    load_words<2>(low, block + group % 8 / 4 * 64 + group % 2 * 32);
    load_words<2>(high, block + 128 + group % 8 / 4 * 32);
    UNROLL
    for (int i = 0; i < 8; i++) {
        float scale = half_at(block + 208) * (signed char)block[192 + group % 8 * 2 + i / 4];
        scale_codes(out, i, byte_fields<4>(low[i], group % 4 / 2 * 4) | byte_fields<2>(high[i], group % 4 * 2) << 4,
                    ZeroPoint{32, scale});
    }
}
