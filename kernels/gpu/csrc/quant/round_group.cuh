// A group of 32 weights as bf16 pairs, by rounding their f32 values. As a template, it yields to a format's own.
template <int N>
DEVICE void read_pairs(const WeightRow& row, u32 group, u32 cols, u32 (&pairs)[N]) {
    float values[2 * N];
    read_group(row, group, cols, values);
    UNROLL
    for (int i = 0; i < N; i++)
        pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
}
