// The tiles of gemm_staged.cu without matrix cores (SIMT): register tiling over f32 FMA. Across a warp's tiles, a lane
// takes eight rows and eight tokens, so each value that it loads is used eight times.
constexpr int WAVE_SIZE = 32;
constexpr int DEPTH = 4;
constexpr int ROWS_HELD = 2;
constexpr int TOKENS_HELD = 4;
#define WAVE WARP

typedef float Tile[ROWS_HELD * TOKENS_HELD];

DEVICE int tile_row(int r) {
    return LANE / 4 + 8 * r;
}
DEVICE int tile_token(int t) {
    return LANE % 4 + 4 * t;
}
DEVICE int result_index(int r, int t) {
    return r * TOKENS_HELD + t;
}

struct WeightFragment {
    float at[ROWS_HELD][DEPTH];
};
struct InputFragment {
    float at[TOKENS_HELD][DEPTH];
};

DEVICE WeightFragment load_weights(const bf16* tile, int stride) {
    WeightFragment weights;
    UNROLL
    for (int r = 0; r < ROWS_HELD; r++)
        load_floats(weights.at[r], tile + tile_row(r) * stride);
    return weights;
}
DEVICE InputFragment load_inputs(const bf16* tile, int stride) {
    InputFragment inputs;
    UNROLL
    for (int t = 0; t < TOKENS_HELD; t++)
        load_floats(inputs.at[t], tile + tile_token(t) * stride);
    return inputs;
}

DEVICE void multiply_tile(Tile& sums, const InputFragment& inputs, const WeightFragment& weights) {
    UNROLL
    for (int k = 0; k < DEPTH; k++) {
        UNROLL
        for (int i = 0; i < ROWS_HELD * TOKENS_HELD; i++)
            sums[i] = fmaf(weights.at[i / TOKENS_HELD][k], inputs.at[i % TOKENS_HELD][k], sums[i]);
    }
}
