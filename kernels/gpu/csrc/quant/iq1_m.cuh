// IQ1_M dequantization. 32 low bytes of entries, and for each its top 3 bits and its shift's sign. Then four times 16
// bits: four 3-bit scales for 16 weights each, and a quarter of an f16 factor.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 bits = 0;
    u32 highs = u16_at(block + 32 + group % 8 * 2);
    u32 scales = u16_at(block + 48 + group % 8 / 2 * 2) >> group % 2 * 6;
    UNROLL
    for (int i = 0; i < 4; i++)
        bits |= block[49 + 2 * i] >> 4 << 4 * i;
    UNROLL
    for (int i = 0; i < 4; i++) {
        u32 high = highs >> 4 * i;
        float scale = half_value(bits) * (2 * (scales >> i / 2 * 3 & 7) + 1);
        shifted_entry(out + 8 * i, block[group % 8 * 4 + i] | (high & 7) << 8, high & 8 ? -SHIFT : SHIFT, scale);
    }
}
