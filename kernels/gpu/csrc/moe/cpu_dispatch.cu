// MoE token dispatch to the CPU, in prefill. Sends the CPU the inputs of the pairs that the host gave it: a block for
// each. The last to finish raises the flag.

KERNEL(cpu_dispatch, 256, 1, PostArgs) {
    pdl_begin();
    u32 pair = args.pairs[args.places[blockIdx.x]];
    copy_bytes((u8*)(args.mailbox.inputs + (u64)blockIdx.x * args.width),
               (const u8*)(args.input + (u64)(pair / args.top_k) * args.width), 2 * args.width, threadIdx.x,
               blockDim.x);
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
