// Q3_K dequantization. 32 bytes of third bits, 64 bytes of codes, a 6-bit scale for each 16 weights, and an f16 factor.
#include "quant/codes.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 high[8], codes[8];
    load_words<2>(high, block);
    load_words<2>(codes, block + 32 + group % 8 / 4 * 32);
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 part = group % 8 * 2 + i / 4;
        int scale = block[96 + part % 8] >> part / 8 * 4 & 15 | (block[104 + part % 4] >> part / 4 * 2 & 3) << 4;
        u32 bytes = byte_fields<2>(codes[i], group % 4 * 2) | byte_fields<1>(high[i], group % 8) << 2;
        scale_codes<true>(out, i, bytes, ZeroPoint{4, half_at(block + 108) * (scale - 32)});
    }
}
