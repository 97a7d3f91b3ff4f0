// Paged attention: addressing the KV cache through the block table, and what the attention kernels share.
#include "attention/kv_dtype.cuh"
#include "vision/spans.cuh"

// A layer's part of a page is [key head][keys, values][token][dimension].

DEVICE Cached* cached(const AttentionArgs& args, const Sequence& sequence, u32 page, u32 kv_head, bool values) {
    return (Cached*)(args.pages[sequence.first_page + page] + args.page_offset) +
           (2 * kv_head + values) * PAGE_TOKENS * args.head_dim;
}

// Sparse attention takes each row as the last token of a sequence that holds only the groups chosen for it.
DEVICE Sequence alone_with_groups(const AttentionArgs& args, u32 index) {
    Sequence sequence = {};
    u32 position = args.rows[args.first_row + index].position;
    u32 complete = (position + 1 - args.by_head) / args.group;
    sequence.first_row = args.first_row + index;
    sequence.position = position - (complete - min(complete, args.budget)) * args.group;
    return sequence;
}
// A key or a value of such a sequence. `group` is that of the arguments, as a constant where it is known.
DEVICE const Cached* chosen_token(const AttentionArgs& args, u32 index, u32 token, u32 group, u32 kv_head,
                                  bool values) {
    u32 run = min(group, (u32)PAGE_TOKENS);
    u64 list = args.by_head ? index * args.kv_heads + kv_head : index;
    const Cached* first = (const Cached*)args.chosen[list * (args.budget + 1) * (group / run) + token / run];
    return first + ((2 * kv_head + values) * PAGE_TOKENS + token % run) * args.head_dim;
}

// How many tokens one at this position sees, and the page of the earliest.
DEVICE u32 seen_by(const AttentionArgs& args, u32 position) {
    return min(max(position + 1 - args.drafts, 1u), args.window);
}
DEVICE u32 first_seen_page(const AttentionArgs& args, u32 position) {
    return (position + 1 - seen_by(args, position)) / PAGE_TOKENS;
}

// How many later tokens it sees as well: with bidirectional attention, those of its image that the step has.
DEVICE u32 seen_ahead(const AttentionArgs& args, const Sequence& sequence, u32 position) {
    const ImageSpan* span = args.bidirectional ? image_at(sequence, position) : nullptr;
    return span ? min(span->start + span->len, sequence.position + sequence.rows) - 1 - position : 0;
}

// A head's sum of weights, which are relative to 2^largest, with its sink's added.
DEVICE float with_sink(const AttentionArgs& args, u32 head, float largest, float total) {
    return args.sinks ? total + exp2f(args.sinks[head] - largest) : total;
}

DEVICE u64 head_index(const AttentionArgs& args, u32 row, u32 head) {
    return ((u64)row * args.heads + head) * args.head_dim;
}

// The logits of a gated head's output gate.
DEVICE const float* gates_of(const AttentionArgs& args, u32 row, u32 head) {
    return args.input + (u64)row * args.input_width + args.gate_start + head * args.query_stride;
}

// What one dimension of a head's result is multiplied by.
DEVICE float output_gate(const AttentionArgs& args, u32 row, u32 head, u32 dim) {
    return args.gated ? sigmoid(gates_of(args, row, head)[dim]) : 1.0f;
}

// A split's record for one head: its unnormalized result, then its largest score (base 2) and its sum of weights.
DEVICE float* partial_of(const AttentionArgs& args, u32 sequence, u32 head, u32 split) {
    return args.partials + (((u64)sequence * args.heads + head) * args.splits + split) * (args.head_dim + 2);
}
