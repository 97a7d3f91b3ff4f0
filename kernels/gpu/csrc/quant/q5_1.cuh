// Q5_1 dequantization. An f16 scale and offset, 32 fifth bits, and 16 bytes of codes.
#include "quant/blocks.cuh"
#include "quant/nibbles.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    scale_nibbles<4>(out, block + 8, *(const u32*)(block + 4), 0, half_at(block), half_at(block + 2));
}
