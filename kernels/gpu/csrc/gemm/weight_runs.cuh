// Vectorized weight loads and dequantization to f32, for gemv_simt.cu and gemm_staged.cu.

// A run is the RUN consecutive weights of a row that a lane loads at once. It lies within one block of scales.
#if BLOCK_QUANT
constexpr int RUN = 32;
struct Run {
    float values[RUN];
};

DEVICE void load_run(Run& run, bool second, const WeightRow& row, u32 index, u32 cols) {
    group_values(second, row, index, cols, run.values);
}
DEVICE void unpack(const Run& run, float (&out)[RUN]) {
    UNROLL
    for (int i = 0; i < RUN; i++)
        out[i] = run.values[i];
}
constexpr float RUN_FACTOR = 1;
#else
constexpr int RUN = 16 / WEIGHT_BYTES;
typedef uint4 Run;

DEVICE void load_run(Run& run, bool, const WeightRow& row, u32 index, u32) {
    run = load_streaming(row.bytes + 16 * index);
}

// Four FP8 codes. RDNA 4 converts them itself; CDNA 3's instruction is for another FP8. Elsewhere two at a time are
// moved into the fields of f16, which multiplications read as they are, and come out 256 times too small.
DEVICE void unpack_fp8(u32 codes, float* out) {
#if NATIVE_FP8
    auto low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
    auto high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true);
    out[0] = low[0];
    out[1] = low[1];
    out[2] = high[0];
    out[3] = high[1];
#else
    u32 even = (codes << 8 & 0x80008000) | (codes << 7 & 0x3f803f80);
    u32 odd = (codes & 0x80008000) | (codes >> 1 & 0x3f803f80);
    out[0] = half_value(even);
    out[1] = half_value(odd);
    out[2] = half_value(even >> 16);
    out[3] = half_value(odd >> 16);
#endif
}

// The weights before their scale and RUN_FACTOR.
DEVICE void unpack(const Run& run, float (&out)[RUN]) {
    if constexpr (WEIGHT_BYTES == 1) {
        UNROLL
        for (int i = 0; i < RUN / 4; i++)
            unpack_fp8(word(run, i), out + 4 * i);
    } else {
        UNROLL
        for (int i = 0; i < RUN; i++)
            out[i] = weight_value((const u8*)&run, i);
    }
}
constexpr float RUN_FACTOR = WEIGHT_BYTES == 1 && !NATIVE_FP8 ? 256 : 1;
#endif

// N bf16 values from an address that is a multiple of their size.
template <int N>
DEVICE void load_floats(float (&out)[N], const bf16* from) {
    struct alignas(2 * N) Pairs {
        u32 at[N / 2];
    } pairs = *(const Pairs*)from;
    UNROLL
    for (int i = 0; i < N / 2; i++) {
        out[2 * i] = low_value(pairs.at[i]);
        out[2 * i + 1] = high_value(pairs.at[i]);
    }
}
