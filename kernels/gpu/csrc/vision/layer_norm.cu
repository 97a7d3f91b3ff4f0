// LayerNorm. A block for each group of each token.

KERNEL(layer_norm, 512, 1, AffineArgs) {
    pdl_begin();
    const float* input = args.input + (u64)blockIdx.x * args.width;
    bf16* out = (bf16*)args.out + (u64)blockIdx.x * args.width;
    float sum = 0;
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x)
        sum += input[col];
    float mean = block_sum(sum) / args.width;
    float squares = 0;
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x)
        squares += (input[col] - mean) * (input[col] - mean);
    float factor = rsqrtf(block_sum(squares) / args.width + args.eps);
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x)
        out[col] = to_bf16((input[col] - mean) * factor * args.weight[col] + args.bias[col]);
}
