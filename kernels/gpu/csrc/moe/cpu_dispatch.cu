// MoE token dispatch to the CPU, in prefill. Sends the CPU the inputs of the pairs that the host gave it: a block for
// each. With no more tokens than pairs, it sends each token once instead. The last to finish raises the flag.

KERNEL(cpu_dispatch, 256, 1, PostArgs) {
    pdl_begin();
    u32 pair = args.pairs[args.places[blockIdx.x]];
    bool by_token = args.tokens <= gridDim.x;
    u32 token = by_token ? blockIdx.x : pair / args.top_k;
    if (token < args.tokens)
        copy_bytes((u8*)(args.mailbox.inputs + (u64)blockIdx.x * args.width),
                   (const u8*)(args.input + (u64)token * args.width), 2 * args.width, threadIdx.x, blockDim.x);
    if (threadIdx.x == 0)
        args.mailbox.input_rows[blockIdx.x] = by_token ? pair / args.top_k : blockIdx.x;
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x)
        return;
    args.routes[pair].cpu_row = blockIdx.x;
    if (atomicAdd(args.posted, 1u) + 1 < gridDim.x)
        return;
    *args.posted = 0;
    __threadfence_system();
    *(volatile u32*)args.mailbox.flag = FLAG_POSTED;
    __threadfence_system();
}
