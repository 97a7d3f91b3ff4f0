// Gathers the hidden states to sample from, ahead of the LM head: a block for each.

KERNEL(gather_rows, 256, 1, GatherArgs) {
    pdl_begin();
    copy_bytes((u8*)(args.out + (u64)blockIdx.x * args.width),
               (const u8*)(args.input + (u64)args.sample_requests[blockIdx.x].row * args.width), 2 * args.width,
               threadIdx.x, blockDim.x);
}
