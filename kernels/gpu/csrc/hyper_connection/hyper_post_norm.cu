// Hyper-connection post and the streams' RMSNorm, a block for each token. With a result, it adds that to the streams.
// With a weight, it then takes their norm.
#include "platform/vector.cuh"

KERNEL(hyper_post_norm, 256, 1, HyperStreamArgs) {
    pdl_begin();
    u64 start = (u64)blockIdx.x * STREAMS * args.width;
    float* result = args.result + (u64)blockIdx.x * args.width;
    bool starts = args.result && !args.gates;
    float gates[STREAMS];
    float squares[STREAMS] = {};
    UNROLL
    for (int s = 0; s < STREAMS; s++)
        gates[s] = args.gates ? args.gates[blockIdx.x * STREAMS + s] : 1.0f;
    for (u32 col = threadIdx.x * VECTOR; col < args.width; col += blockDim.x * VECTOR) {
        Values x[STREAMS] = {};
        Values added = {};
        if (args.result)
            added = load_f32(result + col);
        UNROLL
        for (int s = 0; s < STREAMS; s++) {
            if (!starts)
                x[s] = load_f32(args.streams + start + s * args.width + col);
        }
        UNROLL
        for (int s = 0; s < STREAMS; s++) {
            add_scaled(x[s], added, gates[s]);
            squares[s] += dot(x[s], x[s]);
            if (args.result)
                store(args.streams + start + s * args.width + col, x[s]);
        }
        if (args.result)
            store(result + col, Values{});
    }
    if (!args.norm)
        return;
    UNROLL
    for (int s = 0; s < STREAMS; s++)
        squares[s] = rsqrtf(block_sum(squares[s]) / args.width + args.eps);
    for (u32 col = threadIdx.x * VECTOR; col < args.width; col += blockDim.x * VECTOR) {
        Values x[STREAMS];
        UNROLL
        for (int s = 0; s < STREAMS; s++)
            x[s] = times(load_f32(args.streams + start + s * args.width + col),
                         load_f32(args.norm + s * args.width + col), squares[s]);
        UNROLL
        for (int s = 0; s < STREAMS; s++)
            store(args.normed + start + s * args.width + col, x[s]);
    }
}
