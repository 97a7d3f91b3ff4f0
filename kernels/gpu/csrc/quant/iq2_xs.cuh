// IQ2_XS dequantization. An f16 factor, a 9-bit entry and 7 signs for each 8 weights, and a 4-bit scale for each 16.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    UNROLL
    for (int i = 0; i < 4; i++) {
        u32 run = u16_at(block + 2 + group % 8 * 8 + 2 * i);
        float scale = odd_scale(block, block[66 + group % 8] >> i / 2 * 4 & 15) / 8;
        signed_entry<2>(out + 8 * i, run & 511, even_signs(run >> 9), scale);
    }
}
