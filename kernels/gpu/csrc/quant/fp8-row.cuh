// FP8 weights with a scale for each row (per channel).

constexpr int SCALE_BLOCK = 0;
#include "quant/e4m3.cuh"
