// Q5_K dequantization. As Q4_K, with 32 bytes of fifth bits before the codes.
#include "quant/codes.cuh"
#include "quant/k_scales.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 high[8], codes[8];
    float scale, offset;
    load_words<16>(high, block + 16);
    load_words<16>(codes, block + 48 + group % 8 / 2 * 32);
    group_factors(block, group, scale, offset);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_codes(out, i, byte_fields<4>(codes[i], group % 2 * 4) | byte_fields<1>(high[i], group % 8) << 4,
                    Offset{scale, offset});
}
