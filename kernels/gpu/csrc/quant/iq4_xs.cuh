// IQ4_XS dequantization. An f16 factor, the top bits and the low nibbles of each group's 6-bit scale, and 128 bytes of
// codes.
#include "quant/blocks.cuh"
#include "quant/tables.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 head[2], codes[4];
    load_words<8>(head, block);
    load_words<8>(codes, block + 8 + group % 8 * 16);
    int scale = head[1] >> group % 8 * 4 & 15 | (head[0] >> 16 + group % 8 * 2 & 3) << 4;
    look_up<4>(out, codes, iq4_levels(), half_value(head[0] & 0xffff) * (scale - 32));
}
