// The MoE routing histogram, copied D2H. Hands the experts' token counts to the host, and clears them for the next
// layer.

KERNEL(report_expert_counts, 256, 1, ReportArgs) {
    pdl_begin();
    for (u32 expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
        args.host_counts[expert] = args.counts[expert];
        args.counts[expert] = 0;
    }
}
