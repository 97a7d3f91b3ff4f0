// Begins a block format whose weights are codes under 128 with a scale and an offset. It defines decode_codes, which is
// as decode_group and calls scale_codes. For tensor cores, that then computes two bf16 weights in each instruction.
#include "quant/blocks.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out);

// A weight is (code − zero) · scale + offset, and a format has a zero point or an offset.
struct ZeroPoint {
    float zero, scale;
    static constexpr float offset = 0;
};
struct Offset {
    float scale, offset;
    static constexpr float zero = 0;
};

// Writes the weights of the index-th four codes, in one FMA each. A code is put into the mantissa of 128, which the
// offset takes off. That is exact while the scale has few enough bits, as an f16 times a small integer does. Any other
// needs FINE_SCALE.
template <bool FINE_SCALE = false, class Codes>
DEVICE void scale_codes(float (&out)[32], int index, u32 bytes, Codes codes) {
    if constexpr (FINE_SCALE)
        return scale_bytes(out + 4 * index, bytes, codes.zero, codes.scale, codes.offset);
    float shifted = fmaf(-128 - codes.zero, codes.scale, codes.offset);
    UNROLL
    for (int i = 0; i < 4; i++)
        out[4 * index + i] =
            fmaf(__uint_as_float(__byte_perm(bytes, 0x43000000, 0x7044 + 0x100 * i)), codes.scale, shifted);
}

DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]) {
    decode_codes(row, group, out);
}

#ifdef TENSOR_CORES
DEVICE u32 twice(float value) {
    return pack_bf16(value, value);
}

// In bf16 pairs, a weight is (128 + code + bias) · scale + offset.
struct Centred {
    u32 bias, offset;
};
DEVICE Centred centred(ZeroPoint codes) {
    return {twice(-128 - codes.zero), 0};
}
// Codes are counted from the one whose weight is nearest to 0. That leaves so small an offset that rounding it and the
// scale changes each weight in proportion. From 128 on, bf16 has only whole numbers.
DEVICE Centred centred(Offset codes) {
    u32 bias = twice(fminf(fmaxf(__fdividef(codes.offset, codes.scale) - 128, -255.0f), -128.0f));
    return {bias, twice(fmaf(-128 - high_value(bias), codes.scale, codes.offset))};
}

template <bool FINE_SCALE = false, class Codes>
DEVICE void scale_codes(u32 (&pairs)[16], int index, u32 bytes, Codes codes) {
    constexpr u32 ONES = 0x3f803f80;
    Centred terms = centred(codes);
    UNROLL
    for (int i = 0; i < 2; i++) {
        u32 whole = fma_bf16x2(__byte_perm(bytes, 0x43000000, i ? 0x7372 : 0x7170), ONES, terms.bias);
        pairs[2 * index + i] = fma_bf16x2(whole, twice(codes.scale), terms.offset);
    }
}

DEVICE void read_pairs(const WeightRow& row, u32 group, u32, u32 (&pairs)[16]) {
    decode_codes(row.bytes, group, pairs);
}
#endif
