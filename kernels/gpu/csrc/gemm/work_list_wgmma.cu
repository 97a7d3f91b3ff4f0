// Lists the work of gemm_wgmma.cu over resident experts, so that the host need not wait for a layer's routing. One
// block has a thread for each expert. The widest items come first, which gives persistent blocks even shares. It
// clears the token counts for the next layer.

// Items are sorted into this many widths.
constexpr u32 WIDTHS = 8;

KERNEL(work_list_wgmma, 1024, 1, WorkListArgs) {
    // Class 0 has the widest items.
    __shared__ u32 class_sizes[WIDTHS];
    u32 expert = threadIdx.x;
    bool exists = expert < args.experts;
    u64 weights = exists ? args.addresses[args.slot_of[expert]] : 0;
    if (threadIdx.x < WIDTHS)
        class_sizes[threadIdx.x] = 0;
    __syncthreads();
    pdl_begin();
    u32 count = exists ? args.counts[expert] : 0;
    u32 whole = count / args.item_tokens;
    u32 rest = count % args.item_tokens;
    u32 rest_class = (args.item_tokens - rest) * WIDTHS / args.item_tokens;
    u32 whole_at = whole ? atomicAdd(class_sizes, whole) : 0;
    u32 rest_at = rest ? atomicAdd(class_sizes + rest_class, 1u) : 0;
    u32 used = __syncthreads_count(count);
    u32 length = 0;
    for (u32 i = 0; i < WIDTHS; i++) {
        rest_at += i < rest_class ? class_sizes[i] : 0;
        length += class_sizes[i];
    }
    if (threadIdx.x == 0) {
        *args.length = length;
        atomicAdd(&args.state->totals.hits, (u64)used);
    }
    if (!count)
        return;
    args.counts[expert] = 0;
    Work work = {(u8*)weights, nullptr, args.scales + (u64)expert * args.scales_per_expert, args.pairs};
    for (u32 i = 0; i < whole + (rest > 0); i++) {
        work.first = expert * args.tokens + i * args.item_tokens;
        work.count = i < whole ? args.item_tokens : rest;
        args.list[i < whole ? whole_at + i : rest_at] = work;
    }
}
