// The n-gram embedding's table lookup. A block for each head of each token, so that all of a token's rows cross PCIe at
// once.
#include "embedding/lookup.cuh"

KERNEL(ngram_lookup, 256, 1, NgramArgs) {
    NgramHead head = args.heads[blockIdx.y];
    pdl_begin();
    u64 hash = args.hashes[(u64)blockIdx.x * args.depth + blockIdx.y / (gridDim.y / args.depth)];
    bf16* out = args.out + ((u64)blockIdx.x * gridDim.y + blockIdx.y) * args.width;
    look_up_row(args.table, args.scales, head.first + hash % head.rows, args.width,
                [&](u32 col, float value) { out[col] = to_bf16(value); });
}
