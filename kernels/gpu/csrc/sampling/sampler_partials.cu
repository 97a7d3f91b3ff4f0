// The sampler's first pass: partial argmax and log-sum-exp over parts of each row of logits, so that the whole device
// shares the reading.
#include "sampling/sampler.cuh"

KERNEL(sampler_partials, 512, 1, SampleArgs) {
    SampleRequest request = args.sample_requests[blockIdx.y];
    pdl_begin();
    u32 length = divide_up(args.width, args.parts);
    u32 first = blockIdx.x * length;
    Summary summary =
        summarize(args, request, args.logits + (u64)blockIdx.y * args.width, first, min(first + length, args.width));
    if (threadIdx.x == 0)
        args.summaries[blockIdx.y * args.parts + blockIdx.x] = summary;
}
