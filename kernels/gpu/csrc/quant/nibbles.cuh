// Dequantization of Q4_0, Q4_1, Q5_0, Q5_1 and INT4.

// The 32 codes of a block whose byte j holds codes j and j + 16, with a fifth bit for each in `high`.
template <int ALIGN>
DEVICE void scale_nibbles(float (&out)[32], const u8* from, u32 high, float zero, float scale, float offset) {
    u32 codes[4];
    load_words<ALIGN>(codes, from);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_codes(out + 4 * i, byte_fields<4>(codes[i % 4], i / 4 * 4) | fifth_bits(high >> 4 * i), zero, scale,
                    offset);
}
