// Q5_0 dequantization. An f16 scale, 32 fifth bits, and 16 bytes of codes.
#include "quant/blocks.cuh"
#include "quant/nibbles.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 high[1];
    load_words<2>(high, block + 2);
    scale_nibbles<2>(out, block + 6, high[0], 16, half_at(block), 0);
}
