// Dequantization of Q4_0, Q4_1, Q5_0, Q5_1 and INT4.

// The 32 codes of a block whose byte j holds codes j and j + 16, with a fifth bit for each in `high`.
// A scale that is finer than an f16 needs FINE_SCALE to be exact.
template <int ALIGN, bool FINE_SCALE = false>
DEVICE void scale_nibbles(float (&out)[32], const u8* from, u32 high, float zero, float scale, float offset) {
    u32 codes[4];
    load_words<ALIGN>(codes, from);
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 bytes = byte_fields<4>(codes[i % 4], i / 4 * 4) | fifth_bits(high >> 4 * i);
        if constexpr (FINE_SCALE)
            scale_bytes(out + 4 * i, bytes, zero, scale, offset);
        else
            scale_codes(out + 4 * i, bytes, zero, scale, offset);
    }
}
