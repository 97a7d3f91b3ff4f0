// NVFP4 in blocks of one group.
#include "quant/nvfp4.cuh"
