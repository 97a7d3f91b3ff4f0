// The recurrent gated delta rule for any shape, token by token: a block for each value head of a sequence.
#include "linear_attn/delta.cuh"

KERNEL(delta_portable, 128, 1, DeltaArgs) {
    DYNAMIC_SHARED(shared);
    pdl_begin();
    u32 head = blockIdx.y;
    u32 keys = args.key_dim;
    u32 values = args.value_dim;
    Sequence sequence = args.sequences[blockIdx.z];
    if (sequence.offset)
        return;
    float* q = (float*)shared;
    float* k = q + keys;
    float* v = k + keys;
    float* result = v + values;
    float* state = matrix_in(args, sequence.state_to, head);
    for (u32 i = threadIdx.x; i < keys * values; i += blockDim.x)
        state[i] = sequence.position ? matrix_in(args, sequence.state_from, head)[i] : 0.0f;

    for (u32 token = 0; token < sequence.rows; token++) {
        const float* row = input_row(args, sequence, token);
        float q_squares = 0;
        float k_squares = 0;
        float squares = 0;
        for (u32 i = threadIdx.x; i < 2 * keys + values; i += blockDim.x) {
            Channel channel = head_channel(args, head, i);
            q[i] =
                silu(convolve_past(args, sequence, channel, token) + current_tap(args, channel) * row[channel.input]);
            if (i < 2 * keys)
                (i < keys ? q_squares : k_squares) += q[i] * q[i];
        }
        float q_factor = query_factor(args, block_sum(q_squares));
        float k_factor = key_factor(block_sum(k_squares));
        float beta = beta_of(args, row, head);
        float decay = expf(log_decay_of(args, row, head));
        for (u32 j = threadIdx.x; j < values; j += blockDim.x) {
            float* column = state + j * keys;
            float recalled = 0;
            float read = 0;
            for (u32 i = 0; i < keys; i++)
                recalled += column[i] * k[i];
            float change = beta * (v[j] - decay * recalled * k_factor) * k_factor;
            for (u32 i = 0; i < keys; i++) {
                column[i] = decay * column[i] + change * k[i];
                read += column[i] * q[i];
            }
            if (u64 slot = snapshot_after(sequence, token + 1)) {
                for (u32 i = 0; i < keys; i++)
                    matrix_in(args, slot, head)[j * keys + i] = column[i];
            }
            result[j] = read * q_factor;
            squares += result[j] * result[j];
        }
        float factor = output_factor(args, block_sum(squares));
        for (u32 j = threadIdx.x; j < values; j += blockDim.x)
            output_of(args, sequence, token, head)[j] =
                to_bf16(result[j] * factor * args.norm[j] * output_gate(args, z_of(args, row, head)[j]));
    }
}
