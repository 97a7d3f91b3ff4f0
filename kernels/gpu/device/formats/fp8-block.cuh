constexpr int WEIGHT_BYTES = 1, TERMS = 1, SCALE_BLOCK = 128;

// A code moved into the fields of a wider float keeps its subnormals, and lacks only the difference in exponent bias.
DEVICE float weight_value(const u8* row, u32 col) {
    u32 code = row[col];
    return half_value((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
}

#ifdef TENSOR_CORES
DEVICE void weight_pair(const uint4& raw, int pair, u32 (&terms)[TERMS]) {
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
    terms[0] = multiply_bf16x2(widen_bytes(word(raw, pair / 2), pair % 2) << 4 & 0x87f087f0, TWO_TO_THE_120);
}
#endif
