// Sets up a batched GEMM over heads as a grouped GEMM: each (token, head) pair is a row, and each head a matrix with a
// work item for every `item_tokens` tokens. A block takes a token. An input that is not dense bf16 is copied to one.

KERNEL(head_work_list, 512, 1, HeadListArgs) {
    u32 token = blockIdx.x;
    pdl_begin();
    for (u32 head = blockIdx.y * blockDim.x + threadIdx.x; head < args.heads; head += gridDim.y * blockDim.x) {
        u32* pairs = args.pairs + (u64)head * gridDim.x;
        pairs[token] = token * args.heads + head;
        if (token % args.item_tokens)
            continue;
        Work work = {};
        work.weights = args.weights + head * args.head_bytes;
        work.scales = args.scales + head * args.head_scales;
        work.pairs = pairs;
        work.first = token;
        work.count = min(args.item_tokens, gridDim.x - token);
        args.list[head * divide_up(gridDim.x, args.item_tokens) + token / args.item_tokens] = work;
    }
    if (!args.copy)
        return;
    u32 warps = blockDim.x / 32;
    for (u32 head = blockIdx.y * warps + WARP; head < args.heads; head += gridDim.y * warps) {
        u64 row = (u64)token * args.heads + head;
        _Pragma("unroll 4")
        for (u32 col = LANE; col < args.cols; col += 32) {
            u64 from = row * args.stride + col;
            args.copy[row * args.cols + col] =
                args.is_f32 ? to_bf16(((const float*)args.input)[from]) : ((const bf16*)args.input)[from];
        }
    }
}
