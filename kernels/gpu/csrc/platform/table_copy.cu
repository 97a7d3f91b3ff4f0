// A zero-copy memcpy. Moves small tables between host and device without queueing behind expert transfers on a copy
// engine.

KERNEL(table_copy, 256, 1, CopyArgs) {
    pdl_begin();
    u8* to = args.to ? args.to : (u8*)*args.to_at;
    if (!to)
        return;
    if (args.flag) {
        if (threadIdx.x == 0)
            await_flag(args.flag, FLAG_STAGED);
        __syncthreads();
    }
    copy_bytes(to, args.from, args.bytes, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}
