// AMD's matrix cores: a wave adds the product of two 16 × 16 tiles of bf16, the second transposed, to one of f32.
// Of each operand, lane l holds SHARE columns of row l % 16. Of the result, it holds RESULTS rows of column l % 16.
constexpr int RDNA3 = 0;
constexpr int RDNA4 = 1;
constexpr int CDNA = 2;
constexpr int WAVE_SIZE = CORES == CDNA ? 64 : 32;
constexpr int SHARE = CORES == RDNA3 ? 16 : 256 / WAVE_SIZE;
constexpr int RESULTS = 256 / WAVE_SIZE;
// A scalar, so that branches on it take the whole wave.
#define WAVE ((int)__builtin_amdgcn_readfirstlane(threadIdx.x / WAVE_SIZE))
#define TILE_COLUMN ((int)threadIdx.x % 16)
// Which 16 lanes of its wave a lane is in.
#define QUARTER ((int)threadIdx.x % WAVE_SIZE / 16)

typedef short Fragment __attribute__((vector_size(2 * SHARE), aligned(SHARE < 8 ? 8 : 16)));
typedef float Tile __attribute__((vector_size(4 * RESULTS)));

// The row of a lane's i-th result.
DEVICE int tile_row(int i) {
    return CORES == RDNA3 ? 2 * i + QUARTER : RESULTS * QUARTER + i;
}

// `stride` is in values. On RDNA 3 both halves of a wave hold the whole operand.
DEVICE Fragment load_fragment(const bf16* tile, int stride) {
    return *(const Fragment*)(tile + TILE_COLUMN * stride + QUARTER * SHARE % 16);
}

DEVICE void multiply(Tile& sums, const Fragment& a, const Fragment& b) {
#if CORES == 0
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, sums);
#elif CORES == 1
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, sums);
#else
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0);
#endif
}
