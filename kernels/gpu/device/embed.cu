// A block for each token. The table may lie in host memory.
#include "weights.cuh"

KERNEL(1024, 1, EmbedArgs) {
    begin();
    Row row = args.rows[blockIdx.x];
    WeightRow entry = weight_row(args.table, args.scales, row.lane == NONE ? row.token : args.lanes[row.lane], args.width);
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x)
        args.out[(u64)blockIdx.x * args.width + col] = weight_at(entry, col) * args.scale;
}
