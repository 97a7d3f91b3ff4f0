// MXFP4 dequantization. An E8M0 scale, and 16 bytes of E2M1 codes.
#include "quant/blocks.cuh"
#include "quant/tables.cuh"

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    u32 exponent = block[0];
    u32 codes[4];
    load_words<1>(codes, block + 1);
    look_up<4>(out, codes, doubled_e2m1(),
               __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23));
}
