// The token shift, which gives each row the input of the token before it. A thread takes one column of one row, and
// that of a sequence's first row also writes its states, once it has read the old one.
#include "state/snapshots.cuh"

DEVICE float input_at(const TokenShiftArgs& args, u32 row, u32 col) {
    u64 index = (u64)row * args.width + col;
    return args.is_bf16 ? bf16_value(((const bf16*)args.input)[index]) : ((const float*)args.input)[index];
}

KERNEL(token_shift, 256, 1, TokenShiftArgs) {
    pdl_begin();
    u32 row = blockIdx.x;
    u32 col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= args.width)
        return;
    Sequence sequence = args.sequences[args.rows[row].sequence];
    auto kept = [&](u64 slot) { return (float*)(slot + args.state_offset) + col; };
    bool first = row == sequence.first_row && !sequence.offset;
    args.out[(u64)row * args.width + col] = !first              ? input_at(args, row - 1, col)
                                            : sequence.position ? *kept(sequence.state_from)
                                                                : 0.0f;
    if (!first)
        return;
    each_state_written(sequence, [&](u32 rows, u64 slot) { *kept(slot) = input_at(args, row + rows - 1, col); });
}
