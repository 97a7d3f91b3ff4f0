// Lines up the rows that are picked from: a block for each.

KERNEL(256, 1, GatherArgs) {
    begin();
    copy_bytes((u8*)(args.out + (u64)blockIdx.x * args.width), (const u8*)(args.input + (u64)args.picks[blockIdx.x].row * args.width),
               2 * args.width, threadIdx.x, blockDim.x);
}
