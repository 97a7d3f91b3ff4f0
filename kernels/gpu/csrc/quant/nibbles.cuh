// Dequantization of Q4_0, Q4_1, Q5_0, Q5_1 and INT4.

// The 32 codes of a block whose byte j holds codes j and j + 16, with a fifth bit for each in `high`.
template <int ALIGN, bool FINE_SCALE = false, class Out, class Codes>
DEVICE void scale_nibbles(Out& out, const u8* from, u32 high, Codes codes) {
    u32 words[4];
    load_words<ALIGN>(words, from);
    UNROLL
    for (int i = 0; i < 8; i++)
        scale_codes<FINE_SCALE>(out, i, byte_fields<4>(words[i % 4], i / 4 * 4) | fifth_bits(high >> 4 * i), codes);
}
