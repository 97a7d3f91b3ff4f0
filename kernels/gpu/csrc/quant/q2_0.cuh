// Q2_0 dequantization. An f16 scale, and 16 bytes of 2-bit codes in the order of their columns.
#include "quant/codes.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 codes[2];
    load_words<2>(codes, block + 2 + group % 2 * 8);
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 four = codes[i / 4] >> i % 4 * 8 & 255;
        four |= four << 12;
        scale_codes<true>(out, i, byte_fields<2>(four | four << 6, 0), ZeroPoint{1, half_at(block)});
    }
}
