// The factors of a QK norm that spans all heads. A block for a token's queries, and one for its keys.

KERNEL(qk_norm_factors, 512, 1, AttentionArgs) {
    bool of_keys = blockIdx.y;
    u32 width = (of_keys ? args.kv_heads : args.heads) * args.head_dim;
    const float* in = args.input + (u64)blockIdx.x * args.input_width + (of_keys ? args.key_start : 0);
    pdl_begin();
    float squares = 0;
    _Pragma("unroll 4")
    for (u32 col = threadIdx.x; col < width; col += blockDim.x)
        squares = fmaf(in[col], in[col], squares);
    squares = block_sum(squares);
    if (threadIdx.x == 0)
        args.norm_factors[2 * blockIdx.x + of_keys] = rsqrtf(squares / width + args.eps);
}
