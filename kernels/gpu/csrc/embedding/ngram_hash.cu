// N-gram hashing. A thread for each token hashes it with the one before, the two before, and so on.
#include "state/history.cuh"

KERNEL(ngram_hash, 32, 1, NgramArgs) {
    pdl_begin();
    u32 own = blockIdx.x * blockDim.x + threadIdx.x;
    if (own >= args.tokens)
        return;
    // Ids are kept plus one, which leaves 0 for a token before the start.
    auto fresh = [&](u32 row) {
        return 1 +
               (args.rows[row].token_slot == NONE ? args.rows[row].token : args.token_slots[args.rows[row].token_slot]);
    };
    auto kept = [&](u64 slot, u32 age) { return (u32*)(slot + args.state_offset) + age; };
    with_history(args.sequences[args.rows[own].sequence], own, args.depth, fresh, kept, [&](u32 row, auto past) {
        u64 hash = (past(0) - 1) * args.multipliers[0];
        bool cut = false;
        for (u32 back = 1; back <= args.depth; back++) {
            u32 found = past(back);
            u32 id = cut || !found ? args.boundary : found - 1;
            cut = id == args.boundary;
            args.hashes[(u64)row * args.depth + back - 1] = hash ^= id * args.multipliers[back];
        }
    });
}
