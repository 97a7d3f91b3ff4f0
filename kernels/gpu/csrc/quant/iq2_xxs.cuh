// IQ2_XXS dequantization. An f16 factor. Then, for each group, four entries and a word of 4 × 7 signs and a scale.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    const u8* entries = block + 2 + group % 8 * 8;
    u32 rest = u32_at(entries + 4);
    float scale = odd_scale(block, rest >> 28) / 8;
    UNROLL
    for (int i = 0; i < 4; i++)
        signed_entry<2>(out + 8 * i, entries[i], even_signs(rest >> 7 * i), scale);
}
