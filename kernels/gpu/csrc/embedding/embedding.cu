// The token embedding lookup. A block for each token.
#include "embedding/lookup.cuh"

KERNEL(embedding, BLOCK_QUANT ? 256 : 1024, 1, EmbedArgs) {
    pdl_begin();
    Row row = args.rows[blockIdx.x];
    float* out = args.out + (u64)blockIdx.x * args.width;
    look_up_row(args.table, args.scales, row.token_slot == NONE ? row.token : args.token_slots[row.token_slot],
                args.width, [&](u32 col, float value) { out[col] = value * args.scale; });
}
