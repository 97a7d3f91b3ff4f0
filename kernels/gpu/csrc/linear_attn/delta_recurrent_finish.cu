// What follows delta_recurrent.cu, whose blocks each have only a part of a head: the gated RMSNorm of its results, in
// place, and the conv state. A block takes one head of a sequence, with a thread for each channel and a warp for a
// token.
#include "linear_attn/delta.cuh"

constexpr int THREADS = 2 * KEY_DIM + VALUE_DIM;
constexpr int HELD = VALUE_DIM / 32;

DEVICE void finish(const DeltaArgs& args) {
    pdl_launch_next_op();
    u32 head = blockIdx.y;
    Sequence sequence = args.sequences[blockIdx.z];
    // The first sequence's blocks wait for the kernel before.
    if (sequence.offset)
        return;
    // The projection ended two kernels ago.
    Channel channel = head_channel(args, head, threadIdx.x);
    for (u32 token = 0; token < min(sequence.rows, 8u); token++)
        prefetch(input_row(args, sequence, token) + channel.input);
    for (u32 tap = 0; tap < args.taps; tap++)
        prefetch(history_in(args, sequence.state_from, tap) + channel.kept);
    float gates[HELD];
    auto load_gates = [&](u32 token) {
        const float* z = z_of(args, input_row(args, sequence, min(token, sequence.rows - 1)), head);
        UNROLL
        for (int i = 0; i < HELD; i++)
            gates[i] = args.norm[32 * i + LANE] * output_gate(args, z[32 * i + LANE]);
    };
    load_gates(WARP);
    each_state_written(sequence, [&](u32 rows, u64 slot) {
        if (slot != sequence.state_to)
            save_history(args, sequence, channel, rows, slot);
    });
    pdl_wait();

    for (u32 token = WARP; token < sequence.rows; token += THREADS / 32) {
        if (token != (u32)WARP)
            load_gates(token);
        bf16* out = output_of(args, sequence, token, head) + LANE;
        float results[HELD];
        float squares = 0;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            results[i] = bf16_value(out[32 * i]);
            squares = fmaf(results[i], results[i], squares);
        }
        float factor = output_factor(args, warp_sum(squares));
        UNROLL
        for (int i = 0; i < HELD; i++)
            out[32 * i] = to_bf16(results[i] * factor * gates[i]);
    }
    // The recurrence may have been reading this one.
    save_history(args, sequence, channel, sequence.rows, sequence.state_to);
}

KERNEL(delta_recurrent_finish, THREADS, 1536 / THREADS < 4 ? 1536 / THREADS : 4, DeltaArgs) {
    // As constants, these take every division out of the history's addresses.
    DeltaArgs sized = args;
    sized.key_dim = KEY_DIM;
    sized.value_dim = VALUE_DIM;
    sized.taps = TAPS;
    finish(sized);
}
