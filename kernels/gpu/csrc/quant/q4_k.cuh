// Q4_K dequantization. 16 bytes of factors, then 128 bytes of codes, where two groups share each run of 32.
#include "quant/codes.cuh"
#include "quant/k_scales.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 codes[8];
    float scale, offset;
    load_words<16>(codes, block + 16 + group % 8 / 2 * 32);
    group_factors(block, group, scale, offset);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_codes(out, i, byte_fields<4>(codes[i], group % 2 * 4), Offset{scale, offset});
}
