// An embedding gather with dequantization. Reads one row of a table, which may lie in host memory, with a whole block.
#include "quant/weights.cuh"

// Calls `store(col, value)` for each column.
template <class Store>
DEVICE void look_up_row(const u8* table, const float* scales, u32 row, u32 width, Store store) {
    WeightRow entry = weight_row(false, table, scales, row, width);
    float scale = row_scale(false, scales, row);
#if BLOCK_QUANT
    for (u32 group = threadIdx.x; group < width / 32; group += blockDim.x) {
        float values[32];
        group_values(false, entry, group, width, values);
        UNROLL
        for (int i = 0; i < 32; i++)
            store(32 * group + i, values[i] * scale);
    }
#else
    for (u32 col = threadIdx.x; col < width; col += blockDim.x)
        store(col, weight_at(entry, col) * scale);
#endif
}
