// The RMSNorm of a block's result, fused with the residual add. It leaves zeros in place of the result. A block for
// each token, of which a thread handles VECTOR columns at a time.
#include "platform/vector.cuh"

KERNEL(post_norm, 512, 1, PostNormArgs) {
    u32 first = threadIdx.x * VECTOR;
    u32 stride = blockDim.x * VECTOR;
    float* input = args.input + (u64)blockIdx.x * args.width;
    float* out = args.out + (u64)blockIdx.x * args.width;
    pdl_begin();
    float squares = 0;
    for (u32 col = first; col < args.width; col += stride) {
        Values x = load_f32(input + col);
        squares += dot(x, x);
    }
    float factor = rsqrtf(block_sum(squares) / args.width + args.eps);
    for (u32 col = first; col < args.width; col += stride) {
        Values sum = times(load_f32(input + col), load_f32(args.weight + col), factor * args.scale);
        if (args.adds)
            add_scaled(sum, load_f32(out + col), args.scale);
        store(out + col, sum);
        store(input + col, Values{});
    }
}
