// Gated DeltaNet's conv state update. Keeps the last inputs of the convolution, once every kernel that reads the old
// ones is done.
#include "linear_attn/delta.cuh"

KERNEL(delta_conv_state, 256, 1, DeltaArgs) {
    pdl_begin();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    Sequence sequence = args.sequences[blockIdx.z];
    if (index >= args.value_heads * head_channels(args) || sequence.offset)
        return;
    Channel channel = head_channel(args, index / head_channels(args), index % head_channels(args));
    each_state_written(sequence, [&](u32 rows, u64 slot) { save_history(args, sequence, channel, rows, slot); });
}
