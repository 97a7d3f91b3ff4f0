// Summarizes each row of logits in parts, so that the whole device shares the reading.
#include "sample.cuh"

KERNEL(512, 1, SampleArgs) {
    Pick pick = args.picks[blockIdx.y];
    begin();
    u32 length = divide_up(args.width, args.parts), first = blockIdx.x * length;
    Summary summary = summarize(args, pick, args.logits + (u64)blockIdx.y * args.width, first, min(first + length, args.width));
    if (threadIdx.x == 0) args.summaries[blockIdx.y * args.parts + blockIdx.x] = summary;
}
