// IQ2_S dequantization. An f16 factor, 32 low bytes of entries, 32 bytes of signs, the entries' top two bits, and 16
// scales of 4 bits.
#include "quant/lattice.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    UNROLL
    for (int i = 0; i < 4; i++) {
        u32 entry = block[2 + group % 8 * 4 + i] | (block[66 + group % 8] >> 2 * i & 3) << 8;
        float scale = odd_scale(block, block[74 + group % 8] >> i / 2 * 4 & 15) / 8;
        signed_entry<2>(out + 8 * i, entry, block[34 + group % 8 * 4 + i], scale);
    }
}
