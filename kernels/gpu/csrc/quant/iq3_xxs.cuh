// IQ3_XXS dequantization. An f16 factor, 64 entries, and for each group a word of 4 × 7 signs and a scale.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 rest = u32_at(block + 66 + group % 8 * 4);
    float scale = odd_scale(block, rest >> 28) / 4;
    UNROLL
    for (int i = 0; i < 8; i++)
        signed_entry<1>(out + 4 * i, block[2 + group % 8 * 8 + i], even_signs(rest >> i / 2 * 7) >> i % 2 * 4, scale);
}
