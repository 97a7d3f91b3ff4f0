// Symmetric INT4 dequantization. A bf16 scale, and 16 bytes of codes.
#include "quant/blocks.cuh"
#include "quant/nibbles.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    scale_nibbles<2>(out, block + 2, 0, 8, low_value(*(const unsigned short*)block), 0);
}
