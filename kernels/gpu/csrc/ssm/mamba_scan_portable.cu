// Mamba2's selective scan for any shape, token by token: a thread for each dimension of each head of a sequence.
#include "ssm/mamba.cuh"
#include "state/snapshots.cuh"

KERNEL(mamba_scan_portable, 32, 1, MambaArgs) {
    pdl_begin();
    u32 dim = blockIdx.x * blockDim.x + threadIdx.x;
    u32 head = blockIdx.y;
    Sequence sequence = args.sequences[blockIdx.z];
    if (sequence.offset || dim >= args.head_dim)
        return;
    u32 column = head * args.head_dim + dim;
    float* state = state_in(args, sequence.state_to, column);
    for (u32 i = 0; i < args.state_dim; i++)
        state[i] = sequence.position ? state_in(args, sequence.state_from, column)[i] : 0.0f;

    for (u32 token = 0; token < sequence.rows; token++) {
        u32 row = sequence.first_row + token;
        const float* mixed = mixed_row(args, row);
        const float* b = mixed + group_start(args, head, false);
        const float* c = mixed + group_start(args, head, true);
        float step = softplus(dt_of(args, row, head) + args.dt_bias[head]);
        float decay = expf(args.decay[head] * step);
        float sum = args.skip[head] * mixed[column];
        u64 snapshot = snapshot_after(sequence, token + 1);
        for (u32 i = 0; i < args.state_dim; i++) {
            state[i] = fmaf(step * mixed[column], b[i], decay * state[i]);
            sum = fmaf(state[i], c[i], sum);
            if (snapshot)
                state_in(args, snapshot, column)[i] = state[i];
        }
        args.results[(u64)row * inner_width(args) + column] = sum;
    }
}
