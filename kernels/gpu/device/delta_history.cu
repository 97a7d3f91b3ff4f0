// Keeps the last inputs of the convolution, once every kernel that reads the old ones is done.
#include "delta.cuh"

KERNEL(256, 1, DeltaArgs) {
    begin();
    u32 channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel < channels(args)) save_history(args, args.sequences[blockIdx.z], channel);
}
