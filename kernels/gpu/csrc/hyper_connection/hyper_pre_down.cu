// Hyper-connection pre, fused: the split-K down projection. A block takes one slice of 16 rows of the first matmul; the
// last block of a slice takes the rest of its record. Nothing that it reads is written here, so hyper_pre_up.cu stores
// the joined streams.
#include "hyper_connection/hyper_pre.cuh"

DEVICE Values joined(const HyperStreamArgs& from, u32 row, u32 stream, u32 col) {
    Values x = load_f32(from.streams + ((u64)row * STREAMS + stream) * from.width + col);
    if (from.result)
        add_scaled(x, load_f32(from.result + (u64)row * from.width + col), from.gates[row * STREAMS + stream]);
    return x;
}

DEVICE void measure(const HyperPreArgs& args, u32 stream, u32 first, u32 end) {
    __shared__ float parts[TOKENS][STREAMS + 1][WARPS];
    const HyperStreamArgs& from = args.from;
    u32 base = stream * from.width;
    u32 tokens = token_count(args);
    u32 all = STREAMS * from.width;
    for (u32 col = first + 4 * threadIdx.x; args.inject && col < end; col += 4 * THREADS) {
        UNROLL
        for (int s = 0; s < STREAMS; s++)
            prefetch(args.inject + s * all + base + col);
    }
    pdl_begin();
    for (u32 bunch = 0; bunch < tokens; bunch += BUNCH) {
        float sums[BUNCH][STREAMS + 1] = {};
        for (u32 col = first + 4 * threadIdx.x; col < end; col += 4 * THREADS) {
            Values x[BUNCH];
            Values weights[STREAMS] = {};
            Values norm = load_f32(from.norm + base + col);
            UNROLL
            for (u32 t = 0; t < BUNCH; t++)
                x[t] = joined(from, row_at(args, bunch + t), stream, col);
            UNROLL
            for (int s = 0; s < STREAMS; s++) {
                if (args.inject)
                    weights[s] = times(load_f32(args.inject + s * all + base + col), norm);
            }
            UNROLL
            for (u32 t = 0; t < BUNCH; t++) {
                UNROLL
                for (int s = 0; s <= STREAMS; s++)
                    sums[t][s] += dot(x[t], s < STREAMS ? weights[s % STREAMS] : x[t]);
            }
        }
        UNROLL
        for (u32 t = 0; t < BUNCH; t++) {
            if (bunch + t >= tokens)
                break;
            UNROLL
            for (int s = 0; s <= STREAMS; s++) {
                float sum = warp_sum(sums[t][s]);
                if (LANE == 0)
                    parts[bunch + t][s][WARP] = sum;
            }
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < tokens * (STREAMS + 1); i += THREADS) {
        u32 token = i / (STREAMS + 1);
        u32 field = i % (STREAMS + 1);
        u32 row = first_token() + token;
        float sum = 0;
        float* record = record_of(args, row, blockIdx.y);
        UNROLL
        for (int w = 0; w < WARPS; w++)
            sum += parts[token][field][w];
        record[args.rank + field] = sum;
        if (field == 0)
            record[gate_field(args)] = from.result ? from.gates[row * STREAMS + stream] : 0.0f;
    }
}

KERNEL(hyper_pre_down, THREADS, 2, HyperPreArgs) {
    DYNAMIC_SHARED(shared);
    __shared__ float sums[WARPS][TOKENS][16];
    const HyperStreamArgs& from = args.from;
    u32 stream = blockIdx.y / SLICES;
    u32 first = blockIdx.y % SLICES * args.slice;
    u32 end = min(first + args.slice, from.width);
    u32 base = stream * from.width;
    u32 row = blockIdx.x * 16;
    u32 tokens = token_count(args);
    u32 stride = args.slice + PADDING;
    if (first + 4 * threadIdx.x < end)
        prefetch(from.norm + base + first + 4 * threadIdx.x);
    if (row == args.rank)
        return measure(args, stream, first, end);
    Share share;
    load_share(share, args.down, args.down_scales, row, STREAMS * from.width, base + first + WARP * SPAN, WARPS,
               base + end);
    pdl_begin();

    bf16* inputs = (bf16*)shared;
    for (u32 col = first + 4 * threadIdx.x; col < end; col += 4 * THREADS) {
        Values norm = load_f32(from.norm + base + col);
        for (u32 bunch = 0; bunch < tokens; bunch += BUNCH) {
            Values x[BUNCH];
            UNROLL
            for (u32 t = 0; t < BUNCH; t++)
                x[t] = joined(from, row_at(args, bunch + t), stream, col);
            UNROLL
            for (u32 t = 0; t < BUNCH; t++)
                store(inputs + (bunch + t) * stride + col - first, times(x[t], norm));
        }
    }
    __syncthreads();
    multiply_share(share, inputs + min(LANE / 4u, tokens - 1) * stride - (base + first), sums[WARP]);
    __syncthreads();
    for (u32 i = threadIdx.x; i < 16 * tokens; i += THREADS) {
        float sum = 0;
        UNROLL
        for (int w = 0; w < WARPS; w++)
            sum += sums[w][i / 16][i % 16];
        record_of(args, first_token() + i / 16, blockIdx.y)[row + i % 16] =
            sum * row_scale(false, args.down_scales, row + i % 16);
    }
}
