// Hyper-connection pre, unfused: its last stage. A block for each token takes the mean of its normalized streams,
// weighed by the second GEMM.
#include "platform/vector.cuh"

KERNEL(hyper_pre_blend, 256, 1, HyperPreArgs) {
    pdl_begin();
    u32 width = args.from.width;
    for (u32 col = threadIdx.x * VECTOR; col < width; col += blockDim.x * VECTOR) {
        Values mean = {};
        UNROLL
        for (int s = 0; s < STREAMS; s++) {
            u64 at = ((u64)blockIdx.x * STREAMS + s) * width + col;
            Values weights = load_bf16(args.logits + at);
            UNROLL
            for (int i = 0; i < VECTOR; i++)
                weights.at[i] = sigmoid(weights.at[i]);
            add_scaled(mean, times(weights, load_bf16(args.from.normed + at)), 1.0f / STREAMS);
        }
        store(args.out + (u64)blockIdx.x * width + col, mean);
    }
}
