// GELU, as x · sigmoid(x · P(x²)) for a polynomial P of five terms. A block for each token.

KERNEL(gelu, 512, 1, GeluArgs) {
    pdl_begin();
    const float* __restrict__ input = args.input + (u64)blockIdx.x * args.width;
    bf16* __restrict__ out = args.out + (u64)blockIdx.x * args.width;
    float terms[5];
    UNROLL
    for (int i = 0; i < 5; i++)
        terms[i] = args.terms[i];
    _Pragma("unroll 4")
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x) {
        float x = input[col];
        float polynomial = terms[4];
        UNROLL
        for (int i = 3; i >= 0; i--)
            polynomial = fmaf(polynomial, x * x, terms[i]);
        out[col] = to_bf16(x * sigmoid(x * polynomial));
    }
}
