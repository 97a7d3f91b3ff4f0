// TQ3_1S dequantization. Two f16 scales and 32 codes of 3 bits. They give the weights' Hadamard transform, after some
// were negated.
#include "quant/blocks.cuh"
#include CODEBOOK

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    const u8* block = block_of(row, group);
    UNROLL
    for (int i = 0; i < 32; i++) {
        const u8* eight = block + 4 + i / 8 * 3;
        u32 code = (eight[0] | eight[1] << 8 | eight[2] << 16) >> i % 8 * 3 & 7;
        out[i] = half_at(block + i / 16 * 2) * __uint_as_float(CODEBOOK[code]);
    }
    UNROLL
    for (int stage = 0; stage < 5; stage++) {
        UNROLL
        for (int i = 0; i < 32; i++) {
            if (i >> stage & 1)
                continue;
            float low = out[i];
            float high = out[i | 1 << stage];
            out[i] = low + high;
            out[i | 1 << stage] = low - high;
        }
    }
    constexpr float INVERSE_ROOT_32 = 0.17677669f;
    UNROLL
    for (int i = 0; i < 32; i++)
        out[i] *= NEGATED >> i & 1 ? -INVERSE_ROOT_32 : INVERSE_ROOT_32;
}
