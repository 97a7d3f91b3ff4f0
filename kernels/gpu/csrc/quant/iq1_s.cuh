// IQ1_S dequantization. An f16 factor, 32 low bytes of entries, and for each group their top 4 × 3 bits, a scale and
// the shift's sign.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 rest = u16_at(block + 34 + group % 8 * 2);
    float scale = odd_scale(block, rest >> 12 & 7);
    float shift = rest >> 15 ? -SHIFT : SHIFT;
    UNROLL
    for (int i = 0; i < 4; i++)
        shifted_entry(out + 8 * i, block[2 + group % 8 * 4 + i] | (rest >> 3 * i & 7) << 8, shift, scale);
}
