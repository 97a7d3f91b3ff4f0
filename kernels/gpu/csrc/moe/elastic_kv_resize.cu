// Elastic KV pages: sets how many of them take the expert cache's memory, in one block. A class gives up its first
// slots, which lose their experts. A slot that comes back stays empty until a miss takes it.

KERNEL(elastic_kv_resize, 1024, 1, ElasticArgs) {
    pdl_begin();
    for (u32 index = 0; index < args.classes; index++) {
        EvictionWindow& window = args.windows[index];
        u32 first = window.class_first;
        u32 end = window.end;
        u32 taken = 0;
        for (u32 slot = first + threadIdx.x; slot < end; slot += blockDim.x) {
            if (args.taken_at[slot] > args.pages)
                continue;
            args.cache.slot_of[args.cache.owners[slot]] = NONE;
            args.cache.owners[slot] = args.no_owner;
            taken++;
        }
        taken = block_sum(taken);
        if (threadIdx.x == 0) {
            window.first = first + taken;
            window.hand = 0;
        }
    }
}
