// A block for each token. The table may lie in host memory.
#include "weights.cuh"

KERNEL(GROUPED ? 256 : 1024, 1, EmbedArgs) {
    begin();
    Row row = args.rows[blockIdx.x];
    u32 token = row.lane == NONE ? row.token : args.lanes[row.lane];
    WeightRow entry = weight_row(false, args.table, args.scales, token, args.width);
    float scale = row_scale(false, args.scales, token) * args.scale, *out = args.out + (u64)blockIdx.x * args.width;
#if GROUPED
    for (u32 group = threadIdx.x; group < args.width / 32; group += blockDim.x) {
        float values[32];
        group_values(false, entry, group, args.width, values);
        UNROLL for (int i = 0; i < 32; i++) out[32 * group + i] = values[i] * scale;
    }
#else
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x) out[col] = weight_at(entry, col) * scale;
#endif
}
