// The fused recurrent gated delta rule for decode, with its conv1d. A block takes 32 columns of a value head's matrix
// in registers, and eight lanes share COLUMNS of them. The state is read once for a sequence's rows, while the
// projection before this kernel still runs. delta_recurrent_finish.cu follows it.
//
// Only the recurrence goes token by token, and it needs no barrier. The convolution takes a batch of tokens at once. A
// token's arithmetic is the same wherever it stands in the step.
#include "linear_attn/delta.cuh"

constexpr int COLUMNS = 2;
constexpr int BLOCK_COLUMNS = 32;
constexpr int THREADS = 8 * BLOCK_COLUMNS / COLUMNS;
constexpr int QUADS = KEY_DIM / 32;
// The query, the key, and this block's part of the value.
constexpr int CHANNELS = 2 * KEY_DIM + BLOCK_COLUMNS;
constexpr int ROUNDS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int BATCH = ONE_ROW ? 1 : 4;

// What the recurrence needs of a token.
struct Token {
    float4 mixed[CHANNELS / 4];
    float beta, decay;
    // The slots that keep the state after it, or 0: a snapshot's, and the sequence's own.
    u64 slots[2];
};

// A thread's channel of the convolution. `inputs` are those of the tokens before the batch, and then its own.
struct Convolution {
    u32 channel;
    float taps[TAPS];
    float inputs[TAPS - 1 + BATCH];
};

typedef float4 Matrix[COLUMNS][QUADS];

DEVICE float dot(const float4& a, const float4& b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE u32 first_column() {
    return blockIdx.x * BLOCK_COLUMNS + threadIdx.x / 8 * COLUMNS;
}
// Where a thread's part of a matrix lies.
DEVICE u32 state_index(int c, int i) {
    return (first_column() + c) * 8 * QUADS + 8 * i + threadIdx.x % 8;
}

DEVICE void note_slots(Token (&tokens)[BATCH], const Sequence& sequence, u32 first) {
    if (threadIdx.x < BATCH) {
        u32 rows = first + threadIdx.x + 1;
        tokens[threadIdx.x].slots[0] = snapshot_after(sequence, rows);
        tokens[threadIdx.x].slots[1] = rows == sequence.rows ? sequence.state_to : 0;
    }
}

// Updates the matrix with a token, and returns what its query reads there.
DEVICE u32 recur(const DeltaArgs& args, Matrix& state, const Token& token) {
    u32 part = threadIdx.x % 8;
    float qq = 0;
    float kk = 0;
    float qk = 0;
    float recalled[COLUMNS] = {};
    float read[COLUMNS] = {};
    float4 keys[QUADS];
    UNROLL
    for (int i = 0; i < QUADS; i++) {
        float4 q = token.mixed[8 * i + part];
        float4 k = keys[i] = token.mixed[KEY_DIM / 4 + 8 * i + part];
        qq = dot(q, q, qq);
        kk = dot(k, k, kk);
        qk = dot(q, k, qk);
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            recalled[c] = dot(state[c][i], k, recalled[c]);
            read[c] = dot(state[c][i], q, read[c]);
        }
    }
    float q_factor = query_factor(args, warp_sum<8>(qq));
    float k_factor = key_factor(warp_sum<8>(kk));
    float decay = token.decay;
    qk = warp_sum<8>(qk);
    UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        float value = ((const float*)token.mixed)[2 * KEY_DIM + threadIdx.x / 8 * COLUMNS + c];
        float change = token.beta * (value - decay * warp_sum<8>(recalled[c]) * k_factor) * k_factor;
        read[c] = (decay * warp_sum<8>(read[c]) + change * qk) * q_factor;
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            float4 s = state[c][i];
            float4 k = keys[i];
            state[c][i] = make_float4(fmaf(change, k.x, decay * s.x), fmaf(change, k.y, decay * s.y),
                                      fmaf(change, k.z, decay * s.z), fmaf(change, k.w, decay * s.w));
        }
    }
    return pack_bf16(read[0], read[1]);
}

DEVICE void store_matrix(const DeltaArgs& args, const Matrix& state, u64 slot) {
    float4* to = (float4*)matrix_in(args, slot, blockIdx.y);
    UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        UNROLL
        for (int i = 0; i < QUADS; i++)
            to[state_index(c, i)] = state[c][i];
    }
}

KERNEL(delta_recurrent, THREADS, 4, DeltaArgs) {
    __shared__ Token tokens[BATCH];
    u32 head = blockIdx.y;
    Sequence sequence = args.sequences[blockIdx.z];
    // With these as constants, there are no loops.
    if (ONE_ROW) {
        sequence.rows = 1;
        sequence.offset = 0;
        sequence.snapshots = nullptr;
    }
    // The first sequence's blocks wait for the kernel before.
    if (sequence.offset)
        return;
    Matrix state;
    const float4* from = (const float4*)matrix_in(args, sequence.state_from, head);
    UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        UNROLL
        for (int i = 0; i < QUADS; i++)
            state[c][i] = sequence.position ? from[state_index(c, i)] : make_float4(0, 0, 0, 0);
    }
    // Threads past the last channel repeat it.
    Convolution convolutions[ROUNDS];
    UNROLL
    for (int r = 0; r < ROUNDS; r++) {
        u32 index = min(threadIdx.x + r * THREADS, CHANNELS - 1u);
        Channel channel = head_channel(args, head, index + (index < 2 * KEY_DIM ? 0 : blockIdx.x * BLOCK_COLUMNS));
        convolutions[r].channel = channel.input;
        UNROLL
        for (int i = 0; i < TAPS; i++) {
            convolutions[r].taps[i] = args.conv[channel.input * TAPS + i];
            if (i < TAPS - 1)
                convolutions[r].inputs[i] = channel_input(args, sequence, channel, i + 1 - TAPS);
        }
    }
    float rate = args.decay[head];
    float bias = args.dt_bias[head];
    note_slots(tokens, sequence, 0);
    pdl_begin();

    _Pragma("unroll 1")
    for (u32 first = 0; first < sequence.rows; first += BATCH) {
        u32 count = min(sequence.rows - first, (u32)BATCH);
        // All loads come first, so that they overlap. Tokens past the last repeat it.
        UNROLL
        for (int t = 0; t < BATCH; t++) {
            const float* row = input_row(args, sequence, first + min((u32)t, count - 1));
            UNROLL
            for (int r = 0; r < ROUNDS; r++)
                convolutions[r].inputs[TAPS - 1 + t] = row[convolutions[r].channel];
        }
        // The last threads have the fewest channels, and each takes a token's gates.
        u32 gated = THREADS - 1 - threadIdx.x;
        const float* gated_row = input_row(args, sequence, first + min(gated, count - 1));
        float beta = beta_input(args, gated_row, head);
        float decay = decay_input(args, gated_row, head);
        if (first) {
            __syncthreads();
            note_slots(tokens, sequence, first);
        }

        UNROLL
        for (int r = 0; r < ROUNDS; r++) {
            Convolution& convolution = convolutions[r];
            UNROLL
            for (int t = 0; t < BATCH; t++) {
                float sum = 0;
                UNROLL
                for (int i = 0; i < TAPS; i++)
                    sum = fmaf(convolution.taps[i], convolution.inputs[t + i], sum);
                if (threadIdx.x + r * THREADS < CHANNELS)
                    ((float*)tokens[t].mixed)[threadIdx.x + r * THREADS] = silu(sum);
            }
            UNROLL
            for (int i = 0; i < TAPS - 1; i++)
                convolution.inputs[i] = convolution.inputs[BATCH + i];
        }
        if (gated < BATCH) {
            tokens[gated].beta = sigmoid(beta);
            tokens[gated].decay = expf(rate * softplus(decay + bias));
        }
        __syncthreads();

        _Pragma("unroll 1")
        for (u32 t = 0; t < count; t++) {
            u32 results = recur(args, state, tokens[t]);
            if (threadIdx.x % 8 == 0)
                *(u32*)(output_of(args, sequence, first + t, head) + first_column()) = results;
            _Pragma("unroll 1")
            for (u64 slot : tokens[t].slots) {
                if (slot)
                    store_matrix(args, state, slot);
            }
        }
    }
}
