// MXFP8 dequantization. An E8M0 scale, and 32 E4M3 codes.
#include "quant/blocks.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    // As an f16, a code is a 256th of its value.
    float scale = __uint_as_float((block[0] + 8u) << 23);
    u32 codes[8];
    load_words<1>(codes, block + 1);
    UNROLL
    for (int i = 0; i < 16; i++) {
        u32 pair = __byte_perm(codes[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
        u32 halves = (pair & 0x80008000) | (pair >> 1 & 0x3f803f80);
        out[2 * i] = half_value(halves & 0xffff) * scale;
        out[2 * i + 1] = half_value(halves >> 16) * scale;
    }
}
