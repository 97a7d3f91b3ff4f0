// Gated DeltaNet (linear attention): its recurrent state and causal conv1d, and what its kernels share.

// A layer's part of a state slot is the matrices, [value head][value][key], and then the convolution's history,
// [position % taps][value head][q, k, v]. Each head has its own copy of q and k, so one block can read and write it.
#include "state/snapshots.cuh"

DEVICE u32 key_width(const DeltaArgs& args) {
    return args.key_heads * args.key_dim;
}
DEVICE u32 channels(const DeltaArgs& args) {
    return 2 * key_width(args) + args.value_heads * args.value_dim;
}

DEVICE u32 head_channels(const DeltaArgs& args) {
    return 2 * args.key_dim + args.value_dim;
}

// A channel's place in a row of the input, and in an entry of the history.
struct Channel {
    u32 input, kept;
};

DEVICE float* matrix_in(const DeltaArgs& args, u64 slot, u32 head) {
    return (float*)(slot + args.state_offset) + head * args.key_dim * args.value_dim;
}
DEVICE float* history_in(const DeltaArgs& args, u64 slot, u32 position) {
    return matrix_in(args, slot, args.value_heads) + position % args.taps * args.value_heads * head_channels(args);
}

DEVICE const float* input_row(const DeltaArgs& args, const Sequence& sequence, u32 token) {
    return args.input + (u64)(sequence.first_row + token) * args.input_width;
}

// A channel's input at `token`, counted from the start of this step; earlier ones come from the history.
DEVICE float channel_input(const DeltaArgs& args, const Sequence& sequence, Channel channel, int token) {
    if (token >= 0)
        return input_row(args, sequence, token)[channel.input];
    int position = (int)sequence.position + token;
    float kept = history_in(args, sequence.state_from, max(position, 0))[channel.kept];
    return position < 0 ? 0.0f : kept;
}

// The part of the convolution that comes from tokens before `token`.
DEVICE float convolve_past(const DeltaArgs& args, const Sequence& sequence, Channel channel, int token) {
    float sum = 0;
    UNROLL
    for (u32 back = 1; back < args.taps; back++)
        sum += args.conv[(channel.input + 1) * args.taps - 1 - back] *
               channel_input(args, sequence, channel, token - (int)back);
    return sum;
}
DEVICE float current_tap(const DeltaArgs& args, Channel channel) {
    return args.conv[(channel.input + 1) * args.taps - 1];
}

DEVICE void save_history(const DeltaArgs& args, const Sequence& sequence, Channel channel, int rows, u64 slot) {
    int first = max(rows + 1 - (int)args.taps, sequence.state_from == slot ? 0 : -(int)sequence.position);
    for (int token = first; token < rows; token++)
        history_in(args, slot, sequence.position + token)[channel.kept] = channel_input(args, sequence, channel, token);
}

DEVICE u32 key_head_of(const DeltaArgs& args, u32 head) {
    return args.interleaved ? head % args.key_heads : head / (args.value_heads / args.key_heads);
}
// The i-th value head that reads a key head.
DEVICE u32 value_head_of(const DeltaArgs& args, u32 key_head, u32 i) {
    return args.interleaved ? i * args.key_heads + key_head : key_head * (args.value_heads / args.key_heads) + i;
}

// The channel of the i-th of a value head's q, k and v, laid end to end.
DEVICE Channel head_channel(const DeltaArgs& args, u32 head, u32 i) {
    u32 key_head = key_head_of(args, head);
    u32 kept = head * head_channels(args) + i;
    if (i >= 2 * args.key_dim)
        return {2 * key_width(args) + head * args.value_dim + i - 2 * args.key_dim, kept};
    return {i / args.key_dim * key_width(args) + key_head * args.key_dim + i % args.key_dim, kept};
}

DEVICE const float* z_of(const DeltaArgs& args, const float* row, u32 head) {
    return row + channels(args) + head * args.value_dim;
}
DEVICE float beta_input(const DeltaArgs& args, const float* row, u32 head) {
    return z_of(args, row, args.value_heads)[head];
}
DEVICE float decay_input(const DeltaArgs& args, const float* row, u32 head) {
    return beta_input(args, row, args.value_heads + head);
}
DEVICE float beta_of(const DeltaArgs& args, const float* row, u32 head) {
    return sigmoid(beta_input(args, row, head));
}
DEVICE float log_decay_of(const DeltaArgs& args, const float* row, u32 head) {
    return args.decay[head] * softplus(decay_input(args, row, head) + args.dt_bias[head]);
}

DEVICE float key_factor(float squares) {
    return rsqrtf(squares + 1e-6f);
}
DEVICE float query_factor(const DeltaArgs& args, float squares) {
    return key_factor(squares) * rsqrtf((float)args.key_dim);
}
DEVICE float output_factor(const DeltaArgs& args, float squares) {
    return rsqrtf(squares / args.value_dim + args.eps);
}
DEVICE float output_gate(const DeltaArgs& args, float z) {
    return sigmoid(z) * (args.sigmoid_gate ? 1.0f : z);
}
DEVICE bf16* output_of(const DeltaArgs& args, const Sequence& sequence, u32 token, u32 head) {
    return args.out + ((u64)(sequence.first_row + token) * args.value_heads + head) * args.value_dim;
}
