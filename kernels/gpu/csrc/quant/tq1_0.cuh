// TQ1_0 dequantization. Runs of 32, 16 and 4 bytes, and an f16 scale. A byte is a fraction of 256 whose leading digits
// in base 3 are codes.
#include "quant/blocks.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 col = group % 8 * 32 + 4 * i;
        u32 at = col < 160 ? col % 32 : col < 240 ? 32 + col % 16 : 48;
        u32 digit = col < 160 ? col / 32 : col < 240 ? (col - 160) / 16 : (col - 240) / 4;
        u32 power_of_3 = 0x511b090301ull >> 8 * digit & 255;
        UNROLL
        for (int j = 0; j < 4; j++)
            out[4 * i + j] = byte_value((block[at + j] * power_of_3 & 255) * 3, 1, 1) * half_at(block + 52);
    }
}
