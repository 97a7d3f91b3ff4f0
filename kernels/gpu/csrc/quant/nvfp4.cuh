// NVFP4 dequantization. Four E4M3 scales, then 8 bytes of E2M1 codes for each. A scale has no sign, and its NaN means
// zero.
#include "quant/blocks.cuh"
#include "quant/tables.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 scales = *(const u32*)block >> group % 2 * 16;
    u32 codes[4];
    load_words<4>(codes, block + 4 + group % 2 * 16);
    UNROLL
    for (int i = 0; i < 2; i++) {
        u32 scale = scales >> 8 * i & 0xff;
        look_up<2>(out + 16 * i, codes + 2 * i, doubled_e2m1(), e4m3_value(scale == 0x7f ? 0 : scale & 0x7f) / 2);
    }
}
