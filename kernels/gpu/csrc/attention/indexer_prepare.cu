// Norm and RoPE of the indexer's queries, and the cache write of its mean-pooled keys. A warp for each head of a token,
// and one for its key.
#include "attention/indexer.cuh"
#include "attention/rope.cuh"

KERNEL(indexer_prepare, 128, 1, IndexArgs) {
    const AttentionArgs& all = args.attention;
    u32 head = blockIdx.y * 4 + WARP;
    u32 dims = args.dim;
    Row row = all.rows[blockIdx.x];
    Sequence sequence = all.sequences[row.sequence];
    u64 page = page_of(args, row, row.position);
    pdl_begin();
    if (head > args.heads)
        return;
    const float* in = all.input + (u64)(blockIdx.x + 1) * all.input_width - (args.heads + 1 - head) * dims;
    bool query = head < args.heads;
    u32 group = all.by_head ? 1 : all.group;
    bool pooled = !query && (row.position + 1) % group == 0;
    bool turned = query || pooled;
    float* out = query ? args.queries + ((u64)blockIdx.x * args.heads + head) * dims : key_in(args, page, row.position);
    // Earlier keys of this step may not be in the page yet.
    u32 earlier = pooled ? group - 1 : 0;
    u32 in_step = blockIdx.x - sequence.first_row + sequence.offset;
    auto mean = [&](u32 dim) {
        float sum = in[dim];
        _Pragma("unroll 3")
        for (u32 back = 1; back <= earlier; back++)
            sum += (back <= in_step ? in - (u64)back * all.input_width : out - back * dims)[dim];
        return sum / (earlier + 1);
    };
    const float* weight = query ? args.query_norm : pooled ? args.key_norm : nullptr;
    float factor = weight ? rms_factor(all, dims, mean) : 1.0f;
    scale_and_rope(all, dims, factor, weight, turned ? all.rotated_pairs : 0,
                   rope_position_of(sequence, row.position - earlier), mean,
                   [&](u32 dim, float value) { out[dim] = value; });
}
