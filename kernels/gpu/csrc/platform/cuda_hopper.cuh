// The instructions that only Hopper has: WGMMA, and what warp specialization needs. It follows cuda.cuh.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && ARCHITECTURE >= 90

// Moves registers between warpgroups. Each role must be one branch of a single if/else.
template <int COUNT>
DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An mbarrier in shared memory. A phase ends with `count` arrivals.
DEVICE void init_mbarrier(unsigned long long* barrier, unsigned count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}
DEVICE void arrive(unsigned long long* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Like copy_async, to an address within shared memory. With WHOLE_LINE, L2 fetches all 128 bytes around the source.
template <bool WHOLE_LINE = false>
DEVICE void copy_to_address(unsigned to, const uint4* from) {
    if (WHOLE_LINE)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Arrives once the copies that this thread has started are done.
DEVICE void arrive_after_copies(unsigned long long* barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// A TMA copy to shared memory, of whole vectors or of nothing. It counts as one arrival once it is done.
DEVICE void load_bulk(void* to, const void* from, unsigned bytes, unsigned long long* barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
    if (bytes)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                         shared_address(to)),
                     "l"(from), "r"(bytes), "r"(shared_address(barrier))
                     : "memory");
}
// A TMA copy from shared memory. It returns once that has been read.
DEVICE void store_bulk(void* to, const void* from, unsigned bytes) {
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
        "r"(shared_address(from)), "r"(bytes)
        : "memory");
}
// Waits for the end of the phase of this parity. Before the first has ended, parity 1 passes.
DEVICE void await_phase(unsigned long long* barrier, unsigned parity) {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
}

// WGMMA: matmuls by four warps together, which run on while the warps do other work. Registers that one reads or adds
// to may be touched only between await_wgmma and begin_wgmma, and are pinned there.

// Comes between seeing that shared memory was written, and a WGMMA that reads it.
DEVICE void share_with_tensor_cores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
DEVICE void begin_wgmma() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_wgmma() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
DEVICE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#define SUMS(n) FOUR(c[n]), FOUR(c[n + 1]), FOUR(c[n + 2]), FOUR(c[n + 3])
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_64 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_128                                                                       \
    SUMS_64                                                                            \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_192                                                                       \
    SUMS_128                                                                           \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_256                                                                                   \
    SUMS_192                                                                                       \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// `rest` numbers the operands that follow the sums.
#define WGMMA_OF(n, rest, ...)                        \
    if constexpr (N == n)                             \
    asm volatile(WGMMA(n) "{" SUMS_##n "}, " rest ";" \
                 : __VA_ARGS__                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)BY_COLUMNS))

// For each warp, c (16 × N) += a · the tile that the descriptor `b` names. That has 16 columns of N rows, and is
// transposed, or if BY_COLUMNS 16 rows of N columns. Registers are laid out as for `mma`.
template <int N, bool BY_COLUMNS = false>
DEVICE void wgmma(float (*c)[4], const unsigned (&a)[4], unsigned long long b) {
    static_assert(N == 16 || N == 32 || N % 64 == 0 && N <= 256);
    WGMMA_OF(16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", FOUR(c[0]), FOUR(c[1]));
    WGMMA_OF(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", SUMS(0));
    WGMMA_OF(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", SUMS(0), SUMS(4));
    WGMMA_OF(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", SUMS(0), SUMS(4), SUMS(8), SUMS(12));
    WGMMA_OF(192, "{%96, %97, %98, %99}, %100, 1, 1, 1, %101", SUMS(0), SUMS(4), SUMS(8), SUMS(12), SUMS(16), SUMS(20));
    WGMMA_OF(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", SUMS(0), SUMS(4), SUMS(8), SUMS(12), SUMS(16),
             SUMS(20), SUMS(24), SUMS(28));
}

// c (16 × 64) = a · bᵀ, or with ADDS c plus that. Both are 16 columns of 64 rows in shared memory.
template <bool ADDS>
DEVICE void wgmma_from_shared(float (*c)[4], unsigned long long a, unsigned long long b) {
    asm volatile(WGMMA(64) "{" SUMS_64 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS(0), SUMS(4)
                 : "l"(a), "l"(b), "n"((int)ADDS));
}
#undef WGMMA_OF
#undef SUMS
#endif
