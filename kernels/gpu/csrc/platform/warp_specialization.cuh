// What the WGMMA kernels share. A block is two consumer warpgroups, which multiply, and a producer warpgroup, which
// fills rings of stages in shared memory by cp.async. Each consumer keeps the tensor cores busy while the other does
// the rest.

constexpr int WARPGROUP = 128;
constexpr int CONSUMER_THREADS = 2 * WARPGROUP;
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP;
// A thread's index among the producers.
#define PRODUCER (threadIdx.x % WARPGROUP)

// The barriers of a ring. Its n-th item lies in stage n % COUNT.
template <int COUNT>
struct Ring {
    u64 full[COUNT], empty[COUNT];

    // For one thread. A block's barrier must follow.
    void init() {
        for (int stage = 0; stage < COUNT; stage++) {
            init_mbarrier(full + stage, WARPGROUP);
            init_mbarrier(empty + stage, CONSUMER_THREADS / 32);
        }
    }

    void await_empty(u32 n) {
        await_phase(empty + n % COUNT, ~(n / COUNT) % 2);
    }
    void mark_copied(u32 n) {
        arrive_after_copies(full + n % COUNT);
    }
    void mark_stored(u32 n) {
        arrive(full + n % COUNT);
    }

    void await_full(u32 n) {
        await_phase(full + n % COUNT, n / COUNT % 2);
    }
    void release(u32 n) {
        __syncwarp();
        if (LANE == 0)
            arrive(empty + n % COUNT);
    }
};

// The tensor cores read panels: rows of 64 bf16 in the 128-byte swizzle, from an address that is a multiple of 1,024.
DEVICE u8* first_panel(u8* shared) {
    return shared + -shared_address(shared) % 1024;
}
DEVICE u32 swizzled(u32 row, u32 vector) {
    return 128 * row + 16 * (vector ^ row % 8);
}

// The matrix descriptor of a panel. A tile that is read by columns goes on in panels `panel_bytes` apart.
DEVICE u64 describe(const u8* panel, u32 panel_bytes = 16) {
    constexpr u64 SWIZZLED_ROWS = 1ull << 62 | 1024ull / 16 << 32;
    return SWIZZLED_ROWS | panel_bytes / 16 << 16 | (shared_address(panel) & 0x3ffff) / 16;
}
// A descriptor moved on by some bytes.
DEVICE u64 advanced(u64 descriptor, u32 bytes) {
    return descriptor >> 32 << 32 | ((u32)descriptor + bytes / 16);
}

template <int COUNT, class T>
DEVICE void pin_all(T (*registers)[4]) {
    UNROLL
    for (int i = 0; i < 4 * COUNT; i++)
        pin(registers[i / 4][i % 4]);
}
