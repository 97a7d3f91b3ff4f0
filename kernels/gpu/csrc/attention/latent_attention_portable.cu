// Absorbed MLA without matrix cores, for any shape. A block takes LATENT_HEADS heads of one row, so that it reads each
// cache entry once for them all, and every `splits`-th page.
#include "attention/attention.cuh"
#include "attention/latent.cuh"

constexpr int HEADS = LATENT_HEADS;
constexpr int THREADS = 32 * HEADS;

KERNEL(latent_attention_portable, THREADS, 1, LatentArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ float weights[PAGE_TOKENS][HEADS], shrinks[HEADS];
    __shared__ const bf16* entries[PAGE_TOKENS];
    const AttentionArgs& all = args.attention;
    pdl_begin();
    Sequence sequence = attending(args, blockIdx.z);
    u32 rank = all.head_dim;
    u32 width = rank + 2 * all.rotated_pairs;
    u32 last = all.rows[sequence.first_row].position;
    u32 length = sequence.position + 1;
    u32 unseen = length - seen_by(all, sequence.position);
    if (blockIdx.y * PAGE_TOKENS >= length)
        return;
    // Each warp keeps the softmax of one head. Past the last head, that one repeats.
    float* queries = (float*)shared;
    float* results = queries + HEADS * width;
    u32 head = min(blockIdx.x * HEADS + WARP, all.heads - 1);
    u64 index = (u64)sequence.first_row * all.heads + head;
    for (u32 dim = LANE; dim < width; dim += 32) {
        bf16 query = dim < rank ? args.absorbed[index * rank + dim] : all.queries[index * (width - rank) + dim - rank];
        queries[WARP * width + dim] = bf16_value(query) * all.scale;
        if (dim < rank)
            results[WARP * rank + dim] = 0;
    }
    float largest = -1e30f;
    float total = 0;
    for (u32 first = blockIdx.y * PAGE_TOKENS; first < length; first += all.splits * PAGE_TOKENS) {
        u32 tokens = min(PAGE_TOKENS, length - first);
        __syncthreads();
        if (threadIdx.x < tokens) {
            u32 token = first + threadIdx.x;
            u32 position = args.selection ? held_to(chosen_position(args, sequence, token), last) : token;
            entries[threadIdx.x] = entry_of(all, sequence.first_page, position, width);
        }
        __syncthreads();
        // Eight lanes score a token.
        for (u32 base = 0; base < tokens; base += THREADS / 8) {
            u32 token = base + threadIdx.x / 8;
            const bf16* entry = entries[min(token, tokens - 1)];
            float sums[HEADS] = {};
            _Pragma("unroll 4")
            for (u32 dim = LANE % 8; dim < width; dim += 8) {
                float value = bf16_value(entry[dim]);
                UNROLL
                for (int h = 0; h < HEADS; h++)
                    sums[h] = fmaf(queries[h * width + dim], value, sums[h]);
            }
            UNROLL
            for (int h = 0; h < HEADS; h++) {
                float score = warp_sum<8>(sums[h]);
                if (LANE % 8 == 0)
                    weights[token][h] = score;
            }
        }
        __syncthreads();
        float scores[PAGE_TOKENS / 32];
        float top = largest;
        UNROLL
        for (u32 i = 0; i < PAGE_TOKENS / 32; i++) {
            u32 token = 32 * i + LANE;
            scores[i] = token < tokens && first + token >= unseen ? weights[token][WARP] : NEGATIVE_INFINITY;
            top = fmaxf(top, scores[i]);
        }
        top = warp_max(top);
        float shrink = exp2f(largest - top);
        float sum = 0;
        UNROLL
        for (u32 i = 0; i < PAGE_TOKENS / 32; i++)
            sum += weights[32 * i + LANE][WARP] = exp2f(scores[i] - top);
        largest = top;
        total = total * shrink + warp_sum(sum);
        if (LANE == 0)
            shrinks[WARP] = shrink;
        __syncthreads();
        for (u32 dim = threadIdx.x; dim < rank; dim += THREADS) {
            float sums[HEADS];
            UNROLL
            for (int h = 0; h < HEADS; h++)
                sums[h] = results[h * rank + dim] * shrinks[h];
            _Pragma("unroll 4")
            for (u32 token = 0; token < tokens; token++) {
                float value = bf16_value(entries[token][dim]);
                UNROLL
                for (int h = 0; h < HEADS; h++)
                    sums[h] = fmaf(weights[token][h], value, sums[h]);
            }
            UNROLL
            for (int h = 0; h < HEADS; h++)
                results[h * rank + dim] = sums[h];
        }
    }
    __syncthreads();
    if (blockIdx.x * HEADS + WARP >= all.heads)
        return;
    if (all.splits == 1) {
        for (u32 dim = LANE; dim < rank; dim += 32)
            all.out[index * rank + dim] = to_bf16(results[WARP * rank + dim] / total);
        return;
    }
    float* record = partial_of(all, blockIdx.z, head, blockIdx.y);
    for (u32 dim = LANE; dim < rank; dim += 32)
        record[dim] = results[WARP * rank + dim];
    if (LANE == 0) {
        record[rank] = largest;
        record[rank + 1] = total;
    }
}
