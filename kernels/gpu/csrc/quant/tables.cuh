// Lookup-table dequantization. Formats whose 4-bit codes index a table of 16 small integers. Each is stored as a byte,
// plus 128.
struct Table {
    u32 words[4];
};

DEVICE Table iq4_levels() {
    return {{0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5}};
}
DEVICE Table doubled_e2m1() {
    return {{0x83828180, 0x8c888684, 0x7d7e7f80, 0x74787a7c}};
}

// The 8 · N weights of words whose byte j holds codes j and j + 4 · N.
template <int N>
DEVICE void look_up(float* out, const u32* codes, const Table& table, float scale) {
    UNROLL
    for (int i = 0; i < 2 * N; i++) {
        u32 four = codes[i / 2] >> i % 2 * 16;
        u32 within = four & 0x7777;
        u32 low = __byte_perm(table.words[0], table.words[1], within);
        u32 high = __byte_perm(table.words[2], table.words[3], within);
        u32 bytes = __byte_perm(low, high, 0x3210 | (four & 0x8888) >> 1);
        UNROLL
        for (int j = 0; j < 4; j++)
            out[2 * i + j / 2 + j % 2 * 4 * N] = byte_value(bytes, j, 128) * scale;
    }
}
