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

// 16 bytes that can be indexed.
struct __align__(16) Words {
    unsigned at[4];
    unsigned& operator[](int i) {
        return at[i];
    }
    unsigned operator[](int i) const {
        return at[i];
    }
};

// Keeps the compiler from moving a value's computation or its use past this place.
DEVICE void pin(float& value) {
    asm volatile("" : "+f"(value)::"memory");
}
DEVICE void pin(unsigned& value) {
    asm volatile("" : "+r"(value)::"memory");
}
DEVICE void pin(unsigned char*& pointer) {
    asm volatile("" : "+l"(pointer)::"memory");
}

// Hints that only AMD's compiler needs.
template <bool EARLY_LOADS = false>
DEVICE void keep_order() {}
DEVICE void settle(float&) {}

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
// all before it. It calls pdl_launch_dependents() only once the kernel two places back is known to be over, unless it
// ends an op: see pdl_launch_next_op().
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

// A pointer that came from memory does not say by itself that it is global.
DEVICE void assume_global(const void* pointer) {
    __builtin_assume(__isGlobal(pointer));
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
#define HAS_VECTOR_RED (ARCHITECTURE >= 90 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
DEVICE void add_to(float4* at, float4 v) {
#if HAS_VECTOR_RED
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(at), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
#else
    *at = make_float4(at->x + v.x, at->y + v.y, at->z + v.z, at->w + v.w);
#endif
}
DEVICE void add_to(float2* at, float2 v) {
#if HAS_VECTOR_RED
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(at), "f"(v.x), "f"(v.y));
#else
    *at = make_float2(at->x + v.x, at->y + v.y);
#endif
}

// Spins until the host has raised a flag to `wanted` or beyond; what it wrote before is then visible.
DEVICE void await_flag(const unsigned* flag, unsigned wanted) {
#if ARCHITECTURE >= 70
    unsigned value;
    do
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    while (value < wanted);
#else
    while (*(const volatile unsigned*)flag < wanted) {}
    __threadfence_system();
#endif
}

// Subnormal results become 0.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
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

DEVICE unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
    unsigned sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
}
#endif

DEVICE unsigned pack_f16(float low, float high) {
    unsigned packed;
#if ARCHITECTURE >= 80
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(packed)
        : "f"(low), "f"(high));
#endif
    return packed;
}

#define FOUR(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])

#if ARCHITECTURE >= 70 && ARCHITECTURE < 75
// For each quad pair (lanes 4q to 4q + 3, and those 16 above), c (8 × 8) += a (8 × 4) · b (4 × 8) in f16. A lane gives
// a row of a, and a column of b or, if BY_ROWS, half a row.
#define QUAD_PAIR_MMA(layout)                                                       \
    asm("mma.sync.aligned.m8n8k4.row." layout                                       \
        ".f32.f16.f16.f32 "                                                         \
        "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};" \
        : FOUR(left), FOUR(right)                                                   \
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1))
template <bool BY_ROWS>
DEVICE void quad_pair_mma(float (&left)[4], float (&right)[4], unsigned a0, unsigned a1, unsigned b0, unsigned b1) {
    if (BY_ROWS)
        QUAD_PAIR_MMA("row");
    else
        QUAD_PAIR_MMA("col");
}
#endif

#if ARCHITECTURE >= 75
// c (16 × 8) += a (16 × 16) · b (16 × 8). With g = lane / 4 and t = lane % 4, a lane holds columns 2t and 2t + 1 of
// rows g and g + 8 of c and of each half of a, and rows 2t and 2t + 1 of column g of each half of b.
#define MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : FOUR(c)                                                    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define HALF_MMA(a0, a1, b)                                                                             \
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
        : FOUR(c)                                                                                       \
        : "r"(a0), "r"(a1), "r"(b))
template <bool F16 = false>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if ARCHITECTURE >= 80
    if (F16)
        MMA("f16");
    else
        MMA("bf16");
#else
    static_assert(F16, "Turing has no bf16");
    HALF_MMA(a[0], a[1], b0);
    HALF_MMA(a[2], a[3], b1);
#endif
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
#endif

// Starts a copy of 16 bytes to shared memory, or of zeros unless `valid`. Before Ampere, it is done at once.
#if ARCHITECTURE >= 80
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
#else
DEVICE void copy_async(void* to, const void* from, bool valid = true) {
    *(uint4*)to = valid ? __ldg((const uint4*)from) : make_uint4(0, 0, 0, 0);
}
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void await_copies() {}
#endif
