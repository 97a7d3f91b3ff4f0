// The tiles of gemm_staged.cu on AMD's matrix cores (WMMA or MFMA). Of each operand, lane l holds SHARE columns of row
// l % 16. Of the result, it holds some tokens of row l % 16.
constexpr int WAVE_SIZE = CORES == CDNA ? 64 : 32;
constexpr int DEPTH = 16;
constexpr int SHARE = CORES == RDNA3 ? 16 : 256 / WAVE_SIZE;
constexpr int ROWS_HELD = 1;
constexpr int TOKENS_HELD = 256 / WAVE_SIZE;
// A scalar, so that branches on it take the whole wave.
#define WAVE ((int)__builtin_amdgcn_readfirstlane(threadIdx.x / WAVE_SIZE))
// Which 16 lanes of its wave a lane is in.
#define QUARTER ((int)threadIdx.x % WAVE_SIZE / 16)

typedef short Fragment __attribute__((vector_size(2 * SHARE), aligned(SHARE < 8 ? 8 : 16)));
typedef float Tile __attribute__((vector_size(4 * TOKENS_HELD)));

DEVICE int tile_row(int) {
    return (int)threadIdx.x % 16;
}
DEVICE int tile_token(int t) {
    return CORES == RDNA3 ? 2 * t + QUARTER : TOKENS_HELD * QUARTER + t;
}
DEVICE int result_index(int, int t) {
    return t;
}

// On RDNA 3 both halves of a wave hold the whole operand.
typedef Fragment WeightFragment;
DEVICE Fragment load_weights(const bf16* tile, int stride) {
    return *(const Fragment*)(tile + tile_row(0) * stride + QUARTER * SHARE % 16);
}
DEVICE Fragment load_inputs(const bf16* tile, int stride) {
    return load_weights(tile, stride);
}

DEVICE void multiply_tile(Tile& sums, const Fragment& inputs, const Fragment& weights) {
#if CORES == RDNA3
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(inputs, weights, sums);
#elif CORES == RDNA4
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(inputs, weights, sums);
#else
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(inputs, weights, sums, 0, 0, 0);
#endif
}
