// Soft-caps logits in place, as cap · tanh(logit / cap). A thread for each.

KERNEL(logit_softcap, 256, 1, SoftcapArgs) {
    pdl_begin();
    u32 id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id >= args.width)
        return;
    float* logit = args.logits + (u64)blockIdx.y * args.width + id;
    *logit = args.cap * (1.0f - 2.0f / (1.0f + expf(2.0f * *logit / args.cap)));
}
