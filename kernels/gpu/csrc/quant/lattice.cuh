// Codebook quantization (i-quants). Begins a format where each run of 4 or 8 weights is an entry of a codebook, which
// holds four values to a word, plus 1.
#include "quant/blocks.cuh"
#include CODEBOOK

DEVICE u32 u16_at(const u8* at) {
    return *(const unsigned short*)at;
}
DEVICE u32 u32_at(const u8* at) {
    return u16_at(at) | u16_at(at + 2) << 16;
}

// The block's leading f16 times 2 · code + 1.
DEVICE float odd_scale(const u8* block, u32 code) {
    return half_at(block) * (2 * code + 1);
}

// Eight signs from the low seven bits. The last makes the number of negative weights even.
DEVICE u32 even_signs(u32 bits) {
    return bits & 127 | __popc(bits & 127) << 7;
}

// The 4 · WORDS weights of an entry, with a bit for each negative one.
template <int WORDS>
DEVICE void signed_entry(float* out, u32 entry, u32 signs, float scale) {
    UNROLL
    for (int i = 0; i < 4 * WORDS; i++)
        out[i] = byte_value(CODEBOOK[WORDS * entry + i / 4], i % 4, 1) * (signs >> i & 1 ? -scale : scale);
}

// The 8 weights of an entry, with `shift` added to each value.
DEVICE void shifted_entry(float* out, u32 entry, float shift, float scale) {
    UNROLL
    for (int i = 0; i < 2; i++)
        scale_bytes(out + 4 * i, CODEBOOK[2 * entry + i], 1, scale, shift * scale);
}
