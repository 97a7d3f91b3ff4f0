// Hands the experts' token counts to the host, and clears them for the next layer.

KERNEL(256, 1, ReportArgs) {
    begin();
    for (u32 expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
        args.host_counts[expert] = args.counts[expert];
        args.counts[expert] = 0;
    }
}
