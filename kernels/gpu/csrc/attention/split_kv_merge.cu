// The split-KV reduction of flash decoding. It merges the splits of single tokens or, with no table of sequences, of
// every row of the long ones. A block takes 32 dimensions of a head, and its warps share out the splits.
#include "attention/attention.cuh"

constexpr int MAX_WARPS = 16;

KERNEL(split_kv_merge, 32 * MAX_WARPS, 1, AttentionArgs) {
    __shared__ float sums[MAX_WARPS][32], tops[MAX_WARPS], totals[MAX_WARPS];
    u32 warps = blockDim.x / 32;
    Sequence sequence = {};
    if (args.sequences) {
        sequence = args.chosen ? alone_with_groups(args, blockIdx.z) : args.sequences[blockIdx.z];
    } else {
        if (args.rows[blockIdx.z].sequence < args.decode_rows)
            return pdl_wait();
        sequence.first_row = blockIdx.z;
        sequence.position = args.rows[blockIdx.z].position;
    }
    u32 head = blockIdx.y;
    u32 dim = min(blockIdx.x * 32 + LANE, args.head_dim - 1);
    u32 last = sequence.position + seen_ahead(args, sequence, sequence.position);
    u32 splits = min(args.splits, last / PAGE_TOKENS + 1 - first_seen_page(args, sequence.position));
    float gate = output_gate(args, sequence.first_row, head, dim);
    pdl_begin();

    float top = -1e30f;
    float total = 0;
    float sum = 0;
    auto join = [&](float other_top, float other_total, float other_sum) {
        float raised = fmaxf(top, other_top);
        float mine = exp2f(top - raised);
        float theirs = exp2f(other_top - raised);
        top = raised;
        total = total * mine + other_total * theirs;
        sum = sum * mine + other_sum * theirs;
    };
    _Pragma("unroll 4")
    for (u32 split = WARP; split < splits; split += warps) {
        const float* record = partial_of(args, blockIdx.z, head, split);
        join(record[args.head_dim], record[args.head_dim + 1], record[dim]);
    }
    sums[WARP][LANE] = sum;
    if (LANE == 0) {
        tops[WARP] = top;
        totals[WARP] = total;
    }
    __syncthreads();
    if (WARP || blockIdx.x * 32 + LANE >= args.head_dim)
        return;
    for (u32 warp = 1; warp < min(splits, warps); warp++)
        join(tops[warp], totals[warp], sums[warp][LANE]);
    args.out[head_index(args, sequence.first_row, head) + dim] =
        to_bf16(sum / with_sink(args, head, top, total) * gate);
}
