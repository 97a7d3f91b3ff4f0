// IQ4_NL dequantization. An f16 scale, and 16 bytes of codes.
#include "quant/blocks.cuh"
#include "quant/tables.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 codes[4];
    load_words<2>(codes, block + 2);
    look_up<4>(out, codes, iq4_levels(), half_at(block));
}
