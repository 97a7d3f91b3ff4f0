// A block for each token.
#include "lookup.cuh"

KERNEL(GROUPED ? 256 : 1024, 1, EmbedArgs) {
    begin();
    Row row = args.rows[blockIdx.x];
    float* out = args.out + (u64)blockIdx.x * args.width;
    look_up_row(args.table, args.scales, row.lane == NONE ? row.token : args.lanes[row.lane], args.width,
                [&](u32 col, float value) { out[col] = value * args.scale; });
}
