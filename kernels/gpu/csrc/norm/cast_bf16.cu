// Rounds f32 rows to bf16, and leaves zeros in their place. A block for each token, of which a thread handles VECTOR
// columns at a time.
#include "platform/vector.cuh"

KERNEL(cast_bf16, 512, 1, CastArgs) {
    pdl_begin();
    u64 start = (u64)blockIdx.x * args.width;
    for (u32 col = threadIdx.x * VECTOR; col < args.width; col += blockDim.x * VECTOR) {
        store(args.out + start + col, load_f32(args.input + start + col));
        store(args.input + start + col, Values{});
    }
}
