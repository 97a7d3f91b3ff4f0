// INT4 with a scale and a zero point for 128 columns.
#include "quant/int4.cuh"
