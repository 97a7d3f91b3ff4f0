// FP8 weights with a scale for each 128 × 128 block.

constexpr int SCALE_BLOCK = 128;
#include "quant/e4m3.cuh"
