// Gated DeltaNet's conv state update. Keeps the last inputs of the convolution, once every kernel that reads the old
// ones is done.
#include "linear_attn/delta.cuh"

KERNEL(delta_conv_state, 256, 1, DeltaArgs) {
    pdl_begin();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    Sequence sequence = args.sequences[blockIdx.z];
    if (sequence.offset)
        return;
    bool exists = index < args.value_heads * head_channels(args);
    Channel channel = head_channel(args, index / head_channels(args), index % head_channels(args));
    // A long prompt has hundreds of places for a snapshot and uses few, so a warp looks at 32 at a time.
    u32 places = sequence.snapshots ? sequence.rows / sequence.snapshot_stride : 0;
    for (u32 first = 0; first < places;) {
        u32 own = first + LANE;
        u32 used = ~warp_max(own < places && sequence.snapshots[own] ? ~own : 0u);
        if (used != NONE && exists)
            save_history(args, sequence, channel, (used + 1) * sequence.snapshot_stride, sequence.snapshots[used]);
        first = used == NONE ? first + 32 : used + 1;
    }
    if (exists)
        save_history(args, sequence, channel, sequence.rows, sequence.state_to);
}
