// Average pooling of a token's patches, with a weight and a bias for each column. A block for each token.

KERNEL(patch_pool, 512, 1, AffineArgs) {
    pdl_begin();
    const float* input = args.input + (u64)blockIdx.x * args.patches * args.width;
    float* out = (float*)args.out + (u64)blockIdx.x * args.width;
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x) {
        float sum = 0;
        for (u32 patch = 0; patch < args.patches; patch++)
            sum += input[patch * args.width + col];
        out[col] = sum / args.patches * args.weight[col] + args.bias[col];
    }
}
