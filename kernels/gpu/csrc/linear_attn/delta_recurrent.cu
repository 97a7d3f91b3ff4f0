// The fused recurrent gated delta rule for decode, with its conv1d and gated norm. It takes short sequences token by
// token: a block for each value head, with its matrix in registers. Eight lanes share COLUMNS of its columns. The state
// is read while the projection before this kernel still runs.
#include "linear_attn/delta.cuh"

constexpr int THREADS = 8 * VALUE_DIM / COLUMNS;
constexpr int QUADS = KEY_DIM / 32;
constexpr int CHANNELS = 2 * KEY_DIM + VALUE_DIM;
constexpr int ROUNDS = (CHANNELS + THREADS - 1) / THREADS;

// What a thread reads of a token's row.
struct Token {
    float z, beta, decay, channels[ROUNDS];
};

DEVICE float dot(const float4& a, const float4& b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

KERNEL(delta_recurrent, THREADS, THREADS <= 256 ? 2 : 1, DeltaArgs) {
    __shared__ float4 mixed[CHANNELS / 4];
    __shared__ float result[VALUE_DIM];
    u32 head = blockIdx.y;
    u32 part = threadIdx.x % 8;
    u32 column = threadIdx.x / 8 * COLUMNS;
    Sequence sequence = args.sequences[blockIdx.z];
    // With these as constants, the loop below is straight code whose loads all overlap.
    if (ONE_ROW) {
        sequence.rows = 1;
        sequence.offset = 0;
        sequence.snapshots = nullptr;
    }
    if (sequence.offset)
        return pdl_wait();
    const float4* from = (const float4*)matrix_in(args, sequence.state_from, head);
    float4 state[COLUMNS][QUADS];
    UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        UNROLL
        for (int i = 0; i < QUADS; i++)
            state[c][i] = sequence.position ? from[(column + c) * 8 * QUADS + 8 * i + part] : make_float4(0, 0, 0, 0);
    }
    // A channel's taps and inputs, the newest first.
    float taps[ROUNDS][TAPS];
    float inputs[ROUNDS][TAPS];
    float past[ROUNDS];
    float norm = args.norm[threadIdx.x % VALUE_DIM];
    Channel channel[ROUNDS];
    UNROLL
    for (int r = 0; r < ROUNDS; r++) {
        channel[r] = head_channel(args, head, min(threadIdx.x + r * THREADS, CHANNELS - 1u));
        UNROLL
        for (int back = 0; back < TAPS; back++) {
            taps[r][back] = args.conv[(channel[r].input + 1) * TAPS - 1 - back];
            if (back)
                inputs[r][back] = channel_input(args, sequence, channel[r], -back);
        }
    }
    auto sum_past = [&] {
        UNROLL
        for (int r = 0; r < ROUNDS; r++) {
            past[r] = 0;
            UNROLL
            for (int back = 1; back < TAPS; back++)
                past[r] = fmaf(taps[r][back], inputs[r][back], past[r]);
        }
    };
    auto load = [&](u32 token) {
        const float* row = input_row(args, sequence, token);
        Token loaded = {z_of(args, row, head)[threadIdx.x % VALUE_DIM], beta_input(args, row, head),
                        decay_input(args, row, head)};
        UNROLL
        for (int r = 0; r < ROUNDS; r++)
            loaded.channels[r] = row[channel[r].input];
        return loaded;
    };
    auto store = [&](u64 slot) {
        float4* to = (float4*)matrix_in(args, slot, head);
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            UNROLL
            for (int i = 0; i < QUADS; i++)
                to[(column + c) * 8 * QUADS + 8 * i + part] = state[c][i];
        }
    };

    sum_past();
    float rate = args.decay[head];
    float bias = args.dt_bias[head];
    pdl_begin();
    Token next = load(0);

    // There is one copy of this loop's code, so a token's arithmetic is the same wherever it stands in the step.
    _Pragma("unroll 1")
    for (u32 token = 0; token < sequence.rows; token++) {
        // The next row arrives while this one is computed.
        Token now = next;
        if (!ONE_ROW)
            next = load(min(token + 1, sequence.rows - 1));
        if (token)
            __syncthreads();

        UNROLL
        for (int r = 0; r < ROUNDS; r++) {
            inputs[r][0] = now.channels[r];
            past[r] = fmaf(taps[r][0], inputs[r][0], past[r]);
        }
        float beta = sigmoid(now.beta);
        float decay = expf(rate * softplus(now.decay + bias));
        UNROLL
        for (int r = 0; r < ROUNDS; r++) {
            if (threadIdx.x + r * THREADS < CHANNELS)
                ((float*)mixed)[threadIdx.x + r * THREADS] = silu(past[r]);
        }
        __syncthreads();

        float qq = 0;
        float kk = 0;
        float qk = 0;
        float recalled[COLUMNS] = {};
        float read[COLUMNS] = {};
        float change[COLUMNS];
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            float4 q = mixed[8 * i + part];
            float4 k = mixed[KEY_DIM / 4 + 8 * i + part];
            qq += dot(q, q);
            kk += dot(k, k);
            qk += dot(q, k);
            UNROLL
            for (int c = 0; c < COLUMNS; c++) {
                recalled[c] += dot(state[c][i], k);
                read[c] += dot(state[c][i], q);
            }
        }
        float q_factor = query_factor(args, warp_sum<8>(qq));
        float k_factor = key_factor(warp_sum<8>(kk));
        qk = warp_sum<8>(qk);
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            float value = ((float*)mixed)[2 * KEY_DIM + column + c];
            change[c] = beta * (value - decay * warp_sum<8>(recalled[c]) * k_factor) * k_factor;
            float out = (decay * warp_sum<8>(read[c]) + change[c] * qk) * q_factor;
            if (part == 0)
                result[column + c] = out;
        }
        __syncthreads();
        if (threadIdx.x < VALUE_DIM) {
            float squares = 0;
            UNROLL
            for (int i = 0; i < VALUE_DIM; i += 32)
                squares += result[i + LANE] * result[i + LANE];
            float factor = output_factor(args, warp_sum(squares));
            output_of(args, sequence, token, head)[threadIdx.x] =
                to_bf16(result[threadIdx.x] * factor * norm * output_gate(args, now.z));
        }

        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            UNROLL
            for (int i = 0; i < QUADS; i++) {
                float4 s = state[c][i];
                float4 k = mixed[KEY_DIM / 4 + 8 * i + part];
                state[c][i] = make_float4(fmaf(change[c], k.x, decay * s.x), fmaf(change[c], k.y, decay * s.y),
                                          fmaf(change[c], k.z, decay * s.z), fmaf(change[c], k.w, decay * s.w));
            }
        }
        if (u64 slot = snapshot_after(sequence, token + 1))
            store(slot);
        UNROLL
        for (int r = 0; r < ROUNDS; r++) {
            UNROLL
            for (int back = TAPS - 1; back; back--)
                inputs[r][back] = inputs[r][back - 1];
        }
        sum_past();
    }
    store(sequence.state_to);
    UNROLL
    for (int r = 0; r < ROUNDS; r++) {
        if (threadIdx.x + r * THREADS >= CHANNELS)
            continue;
        if (sequence.rows == 1 && sequence.state_from == sequence.state_to)
            history_in(args, sequence.state_to, sequence.position)[channel[r].kept] = inputs[r][0];
        else
            each_state_written(sequence,
                               [&](u32 rows, u64 slot) { save_history(args, sequence, channel[r], rows, slot); });
    }
}
