// Mamba2's gated RMSNorm: the scan's results times SiLU(z), normalized. A block for each group of a token.
#include "ssm/mamba.cuh"

KERNEL(mamba_gated_norm, 128, 1, MambaArgs) {
    u32 size = inner_width(args) / args.groups;
    u32 first = blockIdx.y * size;
    u64 start = (u64)blockIdx.x * inner_width(args) + first;
    const float* z = input_row(args, blockIdx.x) + first;
    auto gated = [&](u32 col) { return args.results[start + col] * silu(z[col]); };
    pdl_begin();
    float squares = 0;
    _Pragma("unroll 4")
    for (u32 col = threadIdx.x; col < size; col += blockDim.x)
        squares = fmaf(gated(col), gated(col), squares);
    float factor = rsqrtf(block_sum(squares) / size + args.eps);
    _Pragma("unroll 4")
    for (u32 col = threadIdx.x; col < size; col += blockDim.x)
        args.out[start + col] = to_bf16(gated(col) * factor * args.norm[first + col]);
}
