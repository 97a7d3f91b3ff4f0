// Block quantization. Begins a format whose weights are packed in blocks. It defines decode_group, which gives columns
// 32 · group to 32 · group + 31 of a row. Keep it free of branches, so that its loads are issued together.
DEVICE void decode_group(const u8* row, u32 group, float (&out)[32]);

constexpr int SCALE_BLOCK = 0;
constexpr int GROUPS = BLOCK_COLS / 32;
DEVICE void read_group(const WeightRow& row, u32 group, u32, float (&out)[32]) {
    decode_group(row.bytes, group, out);
}

DEVICE const u8* block_of(const u8* row, u32 group) {
    return row + group / GROUPS * BLOCK_BYTES;
}
// An f16 at an even address.
DEVICE float half_at(const u8* at) {
    return half_value(*(const unsigned short*)at);
}

// N words from an address that is a multiple of ALIGN. Only words that hold some of the bytes are touched.
template <int ALIGN, int N>
DEVICE void load_words(u32 (&words)[N], const u8* from) {
    if constexpr (ALIGN % 16 == 0 && N % 4 == 0) {
        UNROLL
        for (int i = 0; i < N / 4; i++) {
            uint4 vector = ((const uint4*)from)[i];
            UNROLL
            for (int j = 0; j < 4; j++)
                words[4 * i + j] = word(vector, j);
        }
    } else if constexpr (ALIGN % 4 == 0) {
        UNROLL
        for (int i = 0; i < N; i++)
            words[i] = ((const u32*)from)[i];
    } else {
        u32 skipped = (u64)from % 4;
        u32 raw[N + 1];
        UNROLL
        for (int i = 0; i <= N; i++)
            raw[i] = ((const u32*)(from - skipped))[i < N || skipped ? i : N - 1];
        UNROLL
        for (int i = 0; i < N; i++)
            words[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skipped);
    }
}

// The low BITS bits of each byte, from bit `first` on.
template <int BITS>
DEVICE u32 byte_fields(u32 bytes, u32 first) {
    return bytes >> first & ((1 << BITS) - 1) * 0x01010101u;
}

// The low four bits, each at bit 4 of a byte.
DEVICE u32 fifth_bits(u32 bits) {
    return (bits & 15) * 0x02040810 & 0x10101010;
}

// A byte, less `zero`. Put into the mantissa of 2²³, it needs no conversion instruction, which is slow.
DEVICE float byte_value(u32 bytes, int index, float zero) {
    return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + index)) - (8388608.0f + zero);
}

// Four weights: (byte − zero) · scale + offset.
DEVICE void scale_bytes(float* out, u32 bytes, float zero, float scale, float offset = 0) {
    UNROLL
    for (int i = 0; i < 4; i++)
        out[i] = fmaf(byte_value(bytes, i, zero), scale, offset);
}

#include "quant/round_group.cuh"
