// Everything that names NVIDIA instructions. Another target supplies the same few definitions.
// ARCHITECTURE is 86 for sm_86. It chooses the instructions, and may be lower than that of the card compiled for.
#define DEVICE static __device__ __forceinline__
// Defines the entry point `name`, which must be its file's name. `ended` is for the profiler.
#define KERNEL(name, threads, blocks, Args)                                                                          \
    DEVICE void kernel(const Args& args);                                                                            \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Args args, unsigned long long* ended) { \
        kernel(args);                                                                                                \
        if (ended && threadIdx.x == 0)                                                                               \
            atomicMax(ended, nanoseconds());                                                                         \
    }                                                                                                                \
    DEVICE void kernel(const Args& args)
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) unsigned char name[]

DEVICE unsigned shuffle(unsigned value, int lane) {
    return __shfl_sync(~0u, value, lane);
}
DEVICE unsigned ballot(bool vote) {
    return __ballot_sync(~0u, vote);
}
DEVICE unsigned shuffle_xor(unsigned value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

DEVICE unsigned warp_max(unsigned value) {
#if ARCHITECTURE >= 80
    return __reduce_max_sync(~0u, value);
#else
    for (int mask = 16; mask; mask /= 2)
        value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

// Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it runs. It calls
// pdl_wait() before it touches what that one reads or writes, and on every path, so that its own end implies the end of
// all before it. It calls pdl_launch_dependents() only once the kernel two places back is known to be over.
DEVICE void pdl_wait() {
#if ARCHITECTURE >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void pdl_launch_dependents() {
#if ARCHITECTURE >= 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    return now;
}

// A load of data that is read once.
DEVICE uint4 load_streaming(const void* from) {
#if ARCHITECTURE >= 70
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
#else
    return *(const uint4*)from;
#endif
}

DEVICE void prefetch(const void* at) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

// A load of what the host may have just written.
DEVICE uint4 load_fresh(const void* from) {
    uint4 v;
    asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

// Adds to memory that no other thread touches, where possible without waiting to read it.
DEVICE void add_to(float4* at, float4 v) {
#if ARCHITECTURE >= 90 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(at), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
#else
    *at = make_float4(at->x + v.x, at->y + v.y, at->z + v.z, at->w + v.w);
#endif
}

// Spins until the host sets a flag; what it wrote before is then visible.
DEVICE void await_flag(const unsigned* flag, unsigned wanted) {
#if ARCHITECTURE >= 70
    unsigned value;
    do
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    while (value != wanted);
#else
    while (*(const volatile unsigned*)flag != wanted) {}
    __threadfence_system();
#endif
}

DEVICE float half_value(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Bytes 2·pair and 2·pair + 1 of a word, each sign-extended to 16 bits.
DEVICE unsigned widen_bytes(unsigned word, int pair) {
    unsigned wide;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(wide) : "r"(word), "r"(pair ? 0xB3A2 : 0x9180));
    return wide;
}

#if ARCHITECTURE >= 80
#define HAS_PACK_BF16
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

DEVICE unsigned pack_f16(float low, float high) {
    unsigned packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

DEVICE unsigned multiply_bf16x2(unsigned a, unsigned b) {
    unsigned product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
    return product;
}

// c (16 × 8) += a (16 × 16) · b (16 × 8). With g = lane / 4 and t = lane % 4, a lane holds columns 2t and 2t + 1 of
// rows g and g + 8 of c and of each half of a, and rows 2t and 2t + 1 of column g of each half of b.
#define MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool F16 = false>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if (F16)
        MMA("f16");
    else
        MMA("bf16");
}

DEVICE unsigned shared_address(const void* pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

// Four 8 × 8 matrices of 16-bit values from shared memory; each lane names one row.
DEVICE void load_matrices(unsigned (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}
DEVICE void load_matrices_transposed(unsigned (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Starts a copy of 16 bytes to shared memory, or of zeros unless `valid`.
DEVICE void copy_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}
DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && ARCHITECTURE >= 90
// WGMMA: matmuls by four warps together, which run on while the warps do other work. Sums that one adds to may be
// touched only between await_warpgroup and begin_warpgroup.
#define FOUR(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
DEVICE void keep_in_place(float (&c)[16][4]) {
    _Pragma("unroll")
    for (int i = 0; i < 16; i++)
        asm volatile("" : FOUR(c[i])::"memory");
}
DEVICE void share_with_tensor_cores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
template <int N>
DEVICE void begin_warpgroup(float (&c)[16][4], unsigned (&a)[4][N][4]) {
    _Pragma("unroll")
    for (int i = 0; i < 16 * N; i++)
        asm volatile("" : "+r"(a[i / 4 / N][i / 4 % N][i % 4])::"memory");
    keep_in_place(c);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_warpgroup() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
DEVICE void await_warpgroup(float (&c)[16][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    keep_in_place(c);
}

// For each warp, c (16 × 128) += a · the k-th 16 columns of a tile of 128 swizzled rows of 64 bf16, transposed.
DEVICE void warpgroup_mma(float (&c)[16][4], const unsigned (&a)[4], const void* tile, int k) {
    constexpr unsigned long long SWIZZLED_ROWS = 1ull << 62 | 64ull << 32 | 1 << 16;
    unsigned long long descriptor = SWIZZLED_ROWS | ((shared_address(tile) & 0x3ffff) / 16 + 2 * k);
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
        : FOUR(c[0]), FOUR(c[1]), FOUR(c[2]), FOUR(c[3]), FOUR(c[4]), FOUR(c[5]), FOUR(c[6]), FOUR(c[7]), FOUR(c[8]),
          FOUR(c[9]), FOUR(c[10]), FOUR(c[11]), FOUR(c[12]), FOUR(c[13]), FOUR(c[14]), FOUR(c[15])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
}
#endif
