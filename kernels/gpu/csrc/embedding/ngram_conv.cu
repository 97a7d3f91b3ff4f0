// The n-gram embedding's causal depthwise conv1d. A thread for each channel of each token adds the dilated convolution
// to the streams.
#include "state/history.cuh"

KERNEL(ngram_conv, 256, 1, NgramGateArgs) {
    pdl_begin();
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
    u32 depth = (TAPS - 1) * args.dilation;
    if (channel >= args.channels)
        return;
    auto fresh = [&](u32 row) { return args.normed[(u64)row * args.channels + channel]; };
    auto kept = [&](u64 slot, u32 age) { return (float*)(slot + args.state_offset) + age * args.channels + channel; };
    with_history(args.sequences[args.rows[blockIdx.x].sequence], blockIdx.x, depth, fresh, kept,
                 [&](u32 row, auto past) {
                     float sum = 0;
                     UNROLL
                     for (u32 tap = 0; tap < TAPS; tap++)
                         sum = fmaf(args.conv[channel * TAPS + tap], past(depth - tap * args.dilation), sum);
                     // A product that fused with this sum in only some callers would make it depend on how a prompt is
                     // cut.
                     float* stream = args.streams + (u64)row * args.channels + channel;
                     *stream = fmaf(sum, sigmoid(sum), *stream);
                 });
}
