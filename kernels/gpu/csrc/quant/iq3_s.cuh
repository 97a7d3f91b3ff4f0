// IQ3_S dequantization. An f16 factor, 64 low bytes of entries, their ninth bits, 32 bytes of signs, and a 4-bit scale
// for each group.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 signs = u32_at(block + 74 + group % 8 * 4);
    u32 high = block[66 + group % 8];
    float scale = odd_scale(block, u32_at(block + 106) >> group % 8 * 4 & 15);
    UNROLL
    for (int i = 0; i < 8; i++)
        signed_entry<1>(out + 4 * i, block[2 + group % 8 * 8 + i] | (high >> i & 1) << 8, signs >> 4 * i, scale);
}
