// TQ2_0 dequantization. 64 bytes of 2-bit codes, where four groups share each run of 32, and an f16 scale.
#include "quant/blocks.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 codes[8];
    load_words<2>(codes, block + group % 8 / 4 * 32);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_bytes(out + 4 * i, byte_fields<2>(codes[i], group % 4 * 2), 1, half_at(block + 64));
}
