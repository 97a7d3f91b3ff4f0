// Paged attention with an online softmax, for any shape: a block for each head of a token, a page at a time.
#include "attention/attention.cuh"

KERNEL(attention_portable, PAGE_TOKENS, 1, AttentionArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ float weights[PAGE_TOKENS];
    __shared__ const Cached* values[PAGE_TOKENS];
    pdl_begin();
    u32 head = blockIdx.y;
    u32 dims = args.head_dim;
    u32 kv_head = head / (args.heads / args.kv_heads);
    float* query = (float*)shared;
    float* result = query + dims;
    u32 own = args.first_row + blockIdx.x;
    Row row = args.rows[own];
    Sequence sequence = args.sequences[row.sequence];
    if (args.chosen)
        row.position = alone_with_groups(args, blockIdx.x).position;
    auto token_at = [&](u32 page, u32 token, bool values) -> const Cached* {
        if (args.chosen)
            return chosen_token(args, blockIdx.x, page * PAGE_TOKENS + token, args.group, kv_head, values);
        return cached(args, sequence, page, kv_head, values) + token * dims;
    };
    for (u32 dim = threadIdx.x; dim < dims; dim += PAGE_TOKENS) {
        query[dim] = bf16_value(args.queries[head_index(args, own, head) + dim]) * args.scale;
        result[dim] = 0;
    }
    __syncthreads();

    float largest = NEGATIVE_INFINITY;
    float total = 0;
    u32 ahead = seen_ahead(args, sequence, row.position);
    u32 last = row.position + ahead;
    for (u32 page = first_seen_page(args, row.position); page * PAGE_TOKENS <= last; page++) {
        u32 tokens = min(PAGE_TOKENS, last + 1 - page * PAGE_TOKENS);
        float score = NEGATIVE_INFINITY;
        if (last - (page * PAGE_TOKENS + threadIdx.x) < seen_by(args, row.position) + ahead) {
            const Cached* key = token_at(page, threadIdx.x, false);
            score = 0;
            for (u32 dim = 0; dim < dims; dim++)
                score += query[dim] * cached_value(key[dim]);
        }
        float raised = fmaxf(largest, block_max(score));
        float shrink = exp2f(largest - raised);
        largest = raised;
        weights[threadIdx.x] = exp2f(score - largest);
        if (threadIdx.x < tokens)
            values[threadIdx.x] = token_at(page, threadIdx.x, true);
        total = total * shrink + block_sum(weights[threadIdx.x]);
        for (u32 dim = threadIdx.x; dim < dims; dim += PAGE_TOKENS) {
            float sum = result[dim] * shrink;
            for (u32 token = 0; token < tokens; token++)
                sum += weights[token] * cached_value(values[token][dim]);
            result[dim] = sum;
        }
    }
    total = with_sink(args, head, largest, total);
    for (u32 dim = threadIdx.x; dim < dims; dim += PAGE_TOKENS)
        args.out[head_index(args, own, head) + dim] = to_bf16(result[dim] / total * output_gate(args, own, head, dim));
}
