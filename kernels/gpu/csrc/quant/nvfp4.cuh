// NVFP4 dequantization. Two E4M3 scales for each group, then 8 bytes of E2M1 codes for each scale. A scale has no sign,
// and its NaN means zero.
#include "quant/blocks.cuh"
#include "quant/tables.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 scales = GROUPS == 2 ? *(const u32*)block >> group % 2 * 16 : *(const unsigned short*)block;
    u32 codes[4];
    load_words<2 * GROUPS>(codes, block + 2 * GROUPS + group % GROUPS * 16);
    UNROLL
    for (int i = 0; i < 2; i++) {
        u32 scale = scales >> 8 * i & 0xff;
        look_up<2>(out + 16 * i, codes + 2 * i, doubled_e2m1(), e4m3_value(scale == 0x7f ? 0 : scale & 0x7f) / 2);
    }
}
