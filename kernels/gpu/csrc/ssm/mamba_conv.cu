// Mamba2's causal depthwise conv1d and SiLU, with its conv state update. A thread for each channel of each token.
#include "ssm/mamba.cuh"
#include "state/history.cuh"

KERNEL(mamba_conv, 256, 1, MambaArgs) {
    Sequence sequence = args.sequences[args.rows[blockIdx.x].sequence];
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
    u32 depth = args.taps - 1;
    pdl_begin();
    if (channel >= channels(args))
        return;
    auto fresh = [&](u32 row) { return input_row(args, row)[inner_width(args) + channel]; };
    auto kept = [&](u64 slot, u32 age) {
        return state_in(args, slot, inner_width(args)) + age * channels(args) + channel;
    };
    with_history(sequence, blockIdx.x, depth, fresh, kept, [&](u32 row, auto past) {
        float sum = args.conv_bias[channel];
        _Pragma("unroll 4")
        for (u32 tap = 0; tap <= depth; tap++)
            sum = fmaf(args.conv[channel * args.taps + tap], past(depth - tap), sum);
        mixed_row(args, row)[channel] = silu(sum);
    });
}
