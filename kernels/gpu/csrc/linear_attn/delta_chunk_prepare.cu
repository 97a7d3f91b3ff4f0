// Chunked gated delta rule, first pass: the causal conv1d, the L2 norm of q and k, and the triangular solve. A block
// for each chunk and key head. Tokens past the end of a sequence get k = 0, β = 0 and no decay.
#include "linear_attn/delta_chunks.cuh"
#include "platform/mma_fragments.cuh"

constexpr int THREADS = 128;

typedef unsigned short f16;
DEVICE f16 to_f16(float value) {
    return (f16)pack_f16(value, 0);
}

DEVICE void convolve(float (&out)[CHUNK], const DeltaArgs& args, const Sequence& sequence, Channel channel, u32 first) {
    float in[CHUNK + TAPS - 1], taps[TAPS];
    UNROLL
    for (int i = 0; i < TAPS; i++)
        taps[i] = args.conv[channel.input * TAPS + i];
    UNROLL
    for (int i = 0; i < TAPS - 1; i++)
        in[i] = channel_input(args, sequence, channel, (int)first + i + 1 - TAPS);
    UNROLL
    for (int i = 0; i < CHUNK; i++)
        in[TAPS - 1 + i] = input_row(args, sequence, min(first + i, sequence.rows - 1))[channel.input];
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        float sum = 0;
        UNROLL
        for (int tap = 0; tap < TAPS; tap++)
            sum += taps[tap] * in[i + tap];
        out[i] = first + i < sequence.rows ? silu(sum) : 0.0f;
    }
}

// One warp; lane j works on token j and on column j of T and A.
DEVICE void write_matrices(ChunkMatrices& matrices, const float (&kk)[CHUNK][CHUNK + 1],
                           const float (&qk)[CHUNK][CHUNK + 1], float (&below)[CHUNK][CHUNK], float beta,
                           float log_decay) {
    float sum = log_decay;
    UNROLL
    for (int step = 1; step < CHUNK; step *= 2) {
        float earlier = shuffle(sum, max(LANE - step, 0));
        if (LANE >= step)
            sum += earlier;
    }
    matrices.beta[LANE] = beta;
    matrices.decay_so_far[LANE] = __expf(sum);
    matrices.decay_to_come[LANE] = __expf(shuffle(sum, CHUNK - 1) - sum);
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        float decay = __expf(fminf(shuffle(sum, i) - sum, 0.0f));
        below[i][LANE] = shuffle(beta, i) * kk[i][LANE] * decay;
        ((f16*)(matrices.a + i * SQUARE_STRIDE))[LANE] = to_f16(LANE <= i ? qk[i][LANE] * decay : 0.0f);
    }
    __syncwarp();
    float column[CHUNK];
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        column[i] = LANE == i;
        UNROLL
        for (int j = 0; j < i; j++)
            column[i] -= below[i][j] * column[j];
        ((f16*)(matrices.t + i * SQUARE_STRIDE))[LANE] = to_f16(column[i]);
    }
    __syncwarp();
}

KERNEL(delta_chunk_prepare, THREADS, 4, DeltaArgs) {
    __shared__ KeyRecord keys;
    __shared__ float products[2][CHUNK][CHUNK + 1];
    __shared__ union alignas(16) {
        float unscaled[CHUNK][KEY_DIM];
        float below[4][CHUNK][CHUNK];
    } work;
    pdl_begin();
    Sequence sequence = args.sequences[blockIdx.z];
    u32 chunk = blockIdx.x;
    u32 first = chunk * CHUNK;
    u32 group = args.value_heads / args.key_heads;
    if (first >= sequence.rows)
        return;

    float mixed[CHUNK];
    for (int is_key = 0; is_key < 2; is_key++) {
        for (u32 i = threadIdx.x; i < KEY_DIM; i += THREADS) {
            convolve(mixed, args, sequence,
                     head_channel(args, value_head_of(args, blockIdx.y, 0), is_key * KEY_DIM + i), first);
            UNROLL
            for (int token = 0; token < CHUNK; token++)
                work.unscaled[token][i] = mixed[token];
        }
        __syncthreads();
        UNROLL
        for (int token = WARP, n = 0; n < CHUNK / 4; n++, token += 4) {
            float squares = 0;
            UNROLL
            for (int i = 0; i < KEY_DIM; i += 32)
                squares += work.unscaled[token][i + LANE] * work.unscaled[token][i + LANE];
            squares = warp_sum(squares);
            float factor = is_key ? key_factor(squares) : query_factor(args, squares);
            f16* out = (f16*)((is_key ? keys.k : keys.q) + token * KEY_STRIDE);
            UNROLL
            for (int i = 0; i < KEY_DIM; i += 32)
                out[i + LANE] = to_f16(work.unscaled[token][i + LANE] * factor);
        }
        __syncthreads();
    }
    uint4* record = (uint4*)key_record(args, sequence, chunk, blockIdx.y);
    for (u32 i = threadIdx.x; i < sizeof(KeyRecord) / 16; i += THREADS)
        record[i] = ((uint4*)&keys)[i];

    // Two warps find K Kᵀ and two find Q Kᵀ.
    float tile[4][4] = {};
    UNROLL
    for (int k = 0; k < KEY_DIM / 16; k++) {
        Fragment a = load_left((WARP / 2 ? keys.q : keys.k) + WARP % 2 * 16 * KEY_STRIDE + 32 * k, KEY_STRIDE);
        UNROLL
        for (int n = 0; n < 2; n++)
            multiply_by_rows(tile + 2 * n, a, keys.k + 16 * n * KEY_STRIDE + 32 * k, KEY_STRIDE);
    }
    UNROLL
    for (int i = 0; i < 16; i++)
        products[WARP / 2][WARP % 2 * 16 + FRAGMENT_ROW + i / 2 % 2 * 8][i / 4 * 8 + FRAGMENT_COLUMN + i % 2] =
            tile[i / 4][i % 4];
    __syncthreads();

    for (u32 i = WARP; i < group; i += 4) {
        u32 head = value_head_of(args, blockIdx.y, i);
        bool real = first + LANE < sequence.rows;
        const float* row = input_row(args, sequence, real ? first + LANE : first);
        write_matrices(value_record(args, sequence, chunk, head)->matrices, products[0], products[1], work.below[WARP],
                       real ? beta_of(args, row, head) : 0.0f, real ? log_decay_of(args, row, head) : 0.0f);
    }
    for (u32 i = threadIdx.x; i < group * VALUE_DIM; i += THREADS) {
        u32 head = value_head_of(args, blockIdx.y, i / VALUE_DIM);
        convolve(mixed, args, sequence, head_channel(args, head, 2 * KEY_DIM + i % VALUE_DIM), first);
        ValueRecord* values = value_record(args, sequence, chunk, head);
        UNROLL
        for (int run = 0; run < RUNS; run++) {
            auto pair = [&](int t) { return pack_f16(mixed[run_token(run, t)], mixed[run_token(run, t + 1)]); };
            values->values[run][i % VALUE_DIM] = make_uint4(pair(0), pair(2), pair(4), pair(6));
        }
    }
}
