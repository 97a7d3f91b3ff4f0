// The tiles of gemm_staged.cu on the f16 tensor cores of Volta and Turing.
#define F16_FRAGMENTS true
#include "platform/mma_fragments.cuh"

constexpr int WAVE_SIZE = 32;
constexpr int DEPTH = 16;
constexpr int ROWS_HELD = 2;
constexpr int TOKENS_HELD = 4;
#define WAVE WARP

typedef float Tile[8];

DEVICE int tile_row(int r) {
    return FRAGMENT_ROW + 8 * r;
}
DEVICE int tile_token(int t) {
    return t / 2 * 8 + FRAGMENT_COLUMN + t % 2;
}
DEVICE int result_index(int r, int t) {
    return t / 2 * 4 + 2 * r + t % 2;
}

typedef Fragment WeightFragment;
DEVICE Fragment load_weights(const bf16* tile, int stride) {
    return load_left((const u8*)tile, 2 * stride);
}
DEVICE Fragment load_inputs(const bf16* tile, int stride) {
    return load_right((const u8*)tile, 2 * stride);
}

DEVICE void multiply_tile(Tile& sums, const Fragment& inputs, const Fragment& weights) {
    multiply((float (*)[4])sums, weights, inputs);
}
