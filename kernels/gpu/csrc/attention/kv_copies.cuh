// Asynchronous copies of the KV cache to shared memory, for bf16 tensor cores. FP8 stays asynchronous and takes no more
// room: a copy lands where its values are to lie as bf16, and the thread that made it widens it there.

// The values in a copy of 16 bytes, and the bytes that they take as bf16.
constexpr int COPY_VALUES = 16 / sizeof(Cached);
constexpr int COPY_BYTES = 2 * COPY_VALUES;

// Each of a block's threads must have awaited its own copies, which are every THREADS-th of TOKENS rows of COPIES.
template <int TOKENS, int COPIES, int STRIDE, int THREADS>
DEVICE void widen_copies(u8* rows) {
#if KV_FP8
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
    _Pragma("unroll 4")
    for (int index = threadIdx.x; index < TOKENS * COPIES; index += THREADS) {
        uint4* at = (uint4*)(rows + index / COPIES * STRIDE + index % COPIES * COPY_BYTES);
        uint4 codes = *at;
        u32 pairs[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            pairs[i] = fma_bf16x2(widen_bytes(word(codes, i / 2), i % 2) << 4 & 0x87f087f0, TWO_TO_THE_120, 0x80008000);
        at[0] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        at[1] = make_uint4(pairs[4], pairs[5], pairs[6], pairs[7]);
    }
#endif
}
