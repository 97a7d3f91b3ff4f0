constexpr int SCALE_BLOCK = 0;
#include "formats/e4m3.cuh"
