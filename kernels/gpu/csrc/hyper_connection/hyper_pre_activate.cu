// Hyper-connection pre, unfused: the activation between its two GEMMs. A block for each token takes SiLU of the first,
// and the gates.

KERNEL(hyper_pre_activate, 128, 1, HyperPreArgs) {
    pdl_begin();
    u32 all = args.rank + STREAMS;
    for (u32 i = threadIdx.x; i < (args.gates ? all : args.rank); i += blockDim.x) {
        float x = args.records[(u64)blockIdx.x * all + i] / STREAMS;
        if (i < args.rank)
            args.low[(u64)blockIdx.x * args.rank + i] = to_bf16(silu(x));
        else
            args.gates[blockIdx.x * STREAMS + i - args.rank] = 2 * sigmoid(x);
    }
}
