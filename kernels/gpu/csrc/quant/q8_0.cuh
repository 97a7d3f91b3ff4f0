// Q8_0 dequantization. An f16 scale, and 32 signed bytes.
#include "quant/blocks.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 codes[8];
    load_words<2>(codes, block + 2);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_bytes(out + 4 * i, codes[i] ^ 0x80808080, 128, half_at(block));
}
