// The H2D fetch of the experts that expert_prefetch_plan.cu listed. Its blocks are small, to fit beside those of the
// kernels that run meanwhile. It leaves PCIe to the running layer's fetches by the clock, since waiting for another
// branch of a graph could last for ever.

KERNEL(expert_prefetch_copy, 64, 32, PrefetchCopyArgs) {
    for (const PrefetchedExpert* expert = args.list; expert->source; expert++) {
        for (u64 after = expert->after; nanoseconds() < after;) {}
        copy_bytes(expert->slot, expert->source, args.bytes, blockIdx.x * blockDim.x + threadIdx.x,
                   gridDim.x * blockDim.x);
    }
}
