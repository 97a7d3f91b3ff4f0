// Sets how many KV pages the expert cache has lent, in one block. A class lends its first slots, which lose their
// experts. A slot that comes back stays empty until a miss takes it.

KERNEL(1024, 1, LendArgs) {
    begin();
    for (u32 index = 0; index < args.classes; index++) {
        Window& window = args.windows[index];
        u32 first = window.class_first, end = window.end, lent = 0;
        for (u32 slot = first + threadIdx.x; slot < end; slot += blockDim.x) {
            if (args.lent_from[slot] > args.pages) continue;
            args.cache.slot_of[args.cache.owners[slot]] = NONE;
            args.cache.owners[slot] = args.nobody;
            lent++;
        }
        lent = block_sum(lent);
        if (threadIdx.x == 0) window.first = first + lent, window.hand = 0;
    }
}
