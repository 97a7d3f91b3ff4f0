// Keeps the last inputs of the convolution, once every kernel that reads the old ones is done.
#include "delta.cuh"

KERNEL(256, 1, DeltaArgs) {
    begin();
    u32 channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels(args)) return;
    Sequence sequence = args.sequences[blockIdx.z];
    for (u32 rows = PAGE_TOKENS; sequence.snapshots && rows <= sequence.rows; rows += PAGE_TOKENS)
        if (u64 slot = snapshot_after(sequence, rows)) save_history(args, sequence, channel, rows, slot);
    save_history(args, sequence, channel, sequence.rows, sequence.state_to);
}
