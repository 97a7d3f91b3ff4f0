// Mamba2: where its inputs and its recurrent state lie.

// A layer's part of a state slot is the matrices, [head][head dimension][state dimension], and then the convolution's
// history, [age][channel].

DEVICE u32 inner_width(const MambaArgs& args) {
    return args.heads * args.head_dim;
}
DEVICE u32 channels(const MambaArgs& args) {
    return inner_width(args) + 2 * args.groups * args.state_dim;
}

// z, the channels and dt.
DEVICE const float* input_row(const MambaArgs& args, u32 row) {
    return args.input + (u64)row * (inner_width(args) + channels(args) + args.heads);
}
DEVICE float dt_of(const MambaArgs& args, u32 row, u32 head) {
    return input_row(args, row)[inner_width(args) + channels(args) + head];
}

// x, B and C.
DEVICE float* mixed_row(const MambaArgs& args, u32 row) {
    return args.mixed + (u64)row * channels(args);
}
// Where a head's B starts in that, or its C.
DEVICE u32 group_start(const MambaArgs& args, u32 head, bool of_c) {
    return inner_width(args) + (of_c * args.groups + head / (args.heads / args.groups)) * args.state_dim;
}

// The state of one column of x.
DEVICE float* state_in(const MambaArgs& args, u64 slot, u32 column) {
    return (float*)(slot + args.state_offset) + column * args.state_dim;
}
