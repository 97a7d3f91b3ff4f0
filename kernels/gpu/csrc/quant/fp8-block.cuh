constexpr int SCALE_BLOCK = 128;
#include "formats/e4m3.cuh"
