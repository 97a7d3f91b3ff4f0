// Hyper-connection pre, fused: the split-K reduction and the up projection. A block takes 16 columns of every stream,
// and each stream has its own warps. Each block adds up the first matmul for itself, which costs less than a launch
// between the two. At the end a thread has one column of one token.
#include "hyper_connection/hyper_pre.cuh"

constexpr u32 STREAM_WARPS = WARPS / STREAMS;

KERNEL(hyper_pre_up, THREADS, 2, HyperPreArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ float sums[WARPS][TOKENS][16], factors[TOKENS][STREAMS], gates[TOKENS][STREAMS];
    const HyperStreamArgs& from = args.from;
    u32 tokens = token_count(args);
    u32 stride = args.rank + PADDING;
    u32 token = threadIdx.x / 16;
    u32 row = row_at(args, token);
    u32 col = blockIdx.x * 16 + threadIdx.x % 16;
    Share share;
    load_share(share, args.up, args.up_scales, WARP / STREAM_WARPS * from.width + blockIdx.x * 16, args.rank,
               WARP % STREAM_WARPS * SPAN, STREAM_WARPS, args.rank);
    float x[STREAMS];
    float norm[STREAMS];
    float* streams = from.streams + (u64)row * STREAMS * from.width + col;
    UNROLL
    for (int s = 0; s < STREAMS; s++)
        norm[s] = from.norm[s * from.width + col];
    pdl_begin();

    float* result = from.result + (u64)row * from.width + col;
    float added = from.result && token < tokens ? *result : 0.0f;
    UNROLL
    for (int s = 0; s < STREAMS; s++)
        x[s] = token < tokens ? streams[s * from.width] : 0.0f;
    if (threadIdx.x < TOKENS * STREAMS) {
        u32 t = threadIdx.x / STREAMS;
        u32 s = threadIdx.x % STREAMS;
        float squares = 0;
        UNROLL
        for (int i = 0; i < SLICES; i++)
            squares += record_of(args, row_at(args, t), s * SLICES + i)[squares_field(args)];
        gates[t][s] = record_of(args, row_at(args, t), s * SLICES)[gate_field(args)];
        factors[t][s] = rsqrtf(squares / from.width + from.eps);
    }

    bf16* low = (bf16*)shared;
    u32 fields = args.rank + (args.gates ? STREAMS : 0);
    for (u32 bunch = 0; bunch < tokens; bunch += BUNCH) {
        for (u32 round = 0; round < fields; round += THREADS) {
            u32 field = round + threadIdx.x;
            float parts[BUNCH][STREAMS] = {};
            UNROLL
            for (u32 t = 0; t < BUNCH; t++) {
                UNROLL
                for (int i = 0; i < STREAMS * SLICES; i++) {
                    if (bunch + t < tokens && field < fields)
                        parts[t][i / SLICES] += record_of(args, first_token() + bunch + t, i)[field];
                }
            }
            // The factors are found while the first records load.
            if (bunch + round == 0)
                __syncthreads();
            UNROLL
            for (u32 t = 0; t < BUNCH; t++) {
                if (bunch + t >= tokens || field >= fields)
                    break;
                float sum = 0;
                UNROLL
                for (int s = 0; s < STREAMS; s++)
                    sum = fmaf(parts[t][s], factors[bunch + t][s], sum);
                if (field < args.rank)
                    low[(bunch + t) * stride + field] = to_bf16(silu(sum / STREAMS));
                else if (blockIdx.x == 0)
                    args.gates[(first_token() + bunch + t) * STREAMS + field - args.rank] = 2 * sigmoid(sum / STREAMS);
            }
        }
    }
    __syncthreads();
    multiply_share(share, low + min(LANE / 4u, tokens - 1) * stride, sums[WARP]);
    __syncthreads();
    if (token >= tokens)
        return;

    float mean = 0;
    UNROLL
    for (int s = 0; s < STREAMS; s++) {
        float logit = 0;
        float stream = fmaf(gates[token][s], added, x[s]);
        UNROLL
        for (u32 w = 0; w < STREAM_WARPS; w++)
            logit += sums[s * STREAM_WARPS + w][token][threadIdx.x % 16];
        mean += sigmoid(logit * row_scale(false, args.up_scales, s * from.width + col)) * stream * factors[token][s] *
                norm[s];
        if (from.result)
            streams[s * from.width] = stream;
    }
    if (from.result)
        *result = 0;
    args.out[(u64)row * from.width + col] = to_bf16(mean / STREAMS);
}
