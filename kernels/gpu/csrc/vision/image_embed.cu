// Puts a tower's rows in place of their placeholders' embeddings, or adds them. A block for each token.
#include "vision/spans.cuh"

KERNEL(image_embed, 512, 1, ImageEmbedArgs) {
    pdl_begin();
    Row row = args.rows[blockIdx.x];
    const ImageSpan* span = image_at(args.sequences[row.sequence], row.position);
    if (!span)
        return;
    const float* from = args.image_rows + (u64)(row.position + span->row_offset) * args.width;
    float* out = args.out + (u64)blockIdx.x * args.width;
    for (u32 col = threadIdx.x; col < args.width; col += blockDim.x)
        out[col] = args.adds ? out[col] + from[col] : from[col];
}
