// What cuda.cuh and NVRTC's built-ins provide, for a kernel that runs on the CPU. It follows fibers.h.

#define DEVICE static inline
#define KERNEL(name, threads, blocks, Args) \
    static void kernel(const Args args);    \
    static void enter(const void* args) {   \
        kernel(*(const Args*)args);         \
    }                                       \
    static int max_threads() {              \
        return threads;                     \
    }                                       \
    static void kernel(const Args args)
#define DYNAMIC_SHARED(name) unsigned char* name = dynamic_shared

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
DEVICE uint2 make_uint2(unsigned x, unsigned y) {
    return {x, y};
}
DEVICE uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}
DEVICE float2 make_float2(float x, float y) {
    return {x, y};
}
DEVICE float4 make_float4(float x, float y, float z, float w) {
    return {x, y, z, w};
}

// Barriers and exchanges

DEVICE void __syncthreads() {
    pause_at(AT_BLOCK_BARRIER);
}
DEVICE void __syncwarp() {
    pause_at(AT_WARP_BARRIER);
}
DEVICE int __syncthreads_count(bool vote) {
    static int count;
    count += vote;
    __syncthreads();
    int total = count;
    __syncthreads();
    count = 0;
    __syncthreads();
    return total;
}

// Every lane's value. Two sets alternate, so that one barrier is enough.
template <class T>
DEVICE const T* exchange(const T& value) {
    static T values[2][32];
    T* set = values[SELF.exchanges++ % 2];
    set[threadIdx.x % 32] = value;
    __syncwarp();
    return set;
}
DEVICE unsigned shuffle(unsigned value, int lane) {
    return exchange(value)[lane % 32];
}
DEVICE unsigned shuffle_xor(unsigned value, int mask) {
    return shuffle(value, threadIdx.x % 32 ^ mask);
}
DEVICE unsigned ballot(bool vote) {
    const bool* votes = exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= (unsigned)votes[lane] << lane;
    return bits;
}
DEVICE unsigned warp_max(unsigned value) {
    const unsigned* values = exchange(value);
    for (int lane = 0; lane < 32; lane++)
        value = values[lane] > value ? values[lane] : value;
    return value;
}

// Arithmetic

template <class A, class B>
DEVICE auto min(A a, B b) -> decltype(a + b) {
    return a < b ? a : b;
}
template <class A, class B>
DEVICE auto max(A a, B b) -> decltype(a + b) {
    return a > b ? a : b;
}
DEVICE float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}
DEVICE unsigned __float_as_uint(float value) {
    return __builtin_bit_cast(unsigned, value);
}
DEVICE float __fdividef(float a, float b) {
    return a / b;
}
DEVICE float rsqrtf(float x) {
    return 1 / __builtin_sqrtf(x);
}
DEVICE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) >> by % 32;
}
DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; i++)
        bytes |= (((unsigned long long)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return bytes;
}
#define __popc __builtin_popcount
#define __expf __builtin_expf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define log2f __builtin_log2f
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define sincosf __builtin_sincosf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define fmaf __builtin_fmaf

DEVICE float half_value(unsigned short bits) {
    float magnitude = __uint_as_float((bits & 0x7fff) << 13) * 0x1p112f;
    if (magnitude >= 65536)
        magnitude = bits & 0x3ff ? __builtin_nanf("") : __builtin_inff();
    return bits >> 15 ? -magnitude : magnitude;
}
DEVICE unsigned pack_f16(float low, float high) {
    return __builtin_bit_cast(unsigned short, (_Float16)low) | __builtin_bit_cast(unsigned short, (_Float16)high) << 16;
}
DEVICE unsigned widen_bytes(unsigned word, int pair) {
    return (unsigned short)(signed char)(word >> 16 * pair) | (unsigned)(signed char)(word >> (16 * pair + 8)) << 16;
}
DEVICE float half_of(unsigned pair, int half) {
    return __uint_as_float(pair >> 16 * half << 16);
}
// Kernels multiply only by powers of two, so nothing needs rounding.
DEVICE unsigned multiply_bf16x2(unsigned a, unsigned b) {
    return __float_as_uint(half_of(a, 0) * half_of(b, 0)) >> 16 |
           (__float_as_uint(half_of(a, 1) * half_of(b, 1)) & 0xffff0000);
}

// Memory

template <class T>
DEVICE T atomicAdd(T* at, T value) {
    T old = *at;
    *at += value;
    return old;
}
template <class T>
DEVICE void atomicMax(T* at, T value) {
    *at = max(*at, value);
}
DEVICE void add_to(float4* at, float4 v) {
    *at = {at->x + v.x, at->y + v.y, at->z + v.z, at->w + v.w};
}
DEVICE void __threadfence_system() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
DEVICE void pdl_wait() {}
DEVICE void pdl_launch_dependents() {}
DEVICE void await_flag(const unsigned* flag, unsigned wanted) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != wanted)
        sched_yield();
}
#define nanoseconds clock_nanoseconds

DEVICE void require_aligned(const void* pointer) {
    if ((size_t)pointer % 16)
        fault = "a 16-byte access was not aligned";
}
DEVICE uint4 load_streaming(const void* from) {
    uint4 value;
    require_aligned(from);
    memcpy(&value, from, 16);
    return value;
}
DEVICE void prefetch(const void*) {}
DEVICE uint4 load_fresh(const void* from) {
    return load_streaming(from);
}

// The destination is NaN until the copy is awaited.
DEVICE void copy_async(void* to, const void* from, bool valid = true) {
    require_aligned(to);
    require_aligned(from);
    memset(to, 0xff, 16);
    if (SELF.copies == MAX_COPIES)
        fault = "too many pending copies";
    else
        SELF.pending[SELF.copies++] = {to, valid ? from : nullptr, SELF.group};
}
DEVICE void commit_copies() {
    SELF.group++;
}
template <int PENDING>
DEVICE void await_copies() {
    int kept = 0;
    for (int i = 0; i < SELF.copies; i++) {
        Copy copy = SELF.pending[i];
        if (copy.group >= SELF.group - PENDING)
            SELF.pending[kept++] = copy;
        else if (copy.from)
            memcpy(copy.to, copy.from, 16);
        else
            memset(copy.to, 0, 16);
    }
    SELF.copies = kept;
}

// Tensor cores, with the fragment layouts of the PTX manual

struct Fragments {
    float a[4][2], b[2][2];
};
template <bool F16 = false>
__attribute__((noinline)) static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    auto value = [](unsigned pair, int half) { return F16 ? half_value(pair >> 16 * half) : half_of(pair, half); };
    Fragments mine;
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < 4; i++)
            mine.a[i][half] = value(a[i], half);
        mine.b[0][half] = value(b0, half);
        mine.b[1][half] = value(b1, half);
    }
    const Fragments* all = exchange(mine);
    int group = threadIdx.x % 32 / 4;
    int pair = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        for (int t = 0; t < 4; t++) {
            const Fragments& row = all[4 * group + t];
            const Fragments& column = all[4 * (2 * pair + i % 2) + t];
            c[i] += row.a[i / 2][0] * column.b[0][0] + row.a[i / 2][1] * column.b[0][1] +
                    row.a[2 + i / 2][0] * column.b[1][0] + row.a[2 + i / 2][1] * column.b[1][1];
        }
    }
}

__attribute__((noinline)) static void load_matrices(unsigned (&r)[4], const void* row, bool transposed = false) {
    const uint4* rows = exchange(load_streaming(row));
    int group = threadIdx.x % 32 / 4;
    int pair = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        auto at = [&](int row, int col) { return (unsigned)((const unsigned short*)(rows + 8 * i + row))[col]; };
        r[i] = transposed ? at(2 * pair, group) | at(2 * pair + 1, group) << 16
                          : at(group, 2 * pair) | at(group, 2 * pair + 1) << 16;
    }
}
DEVICE void load_matrices_transposed(unsigned (&r)[4], const void* row) {
    load_matrices(r, row, true);
}

// Warpgroup matmuls finish at once here.
DEVICE unsigned shared_address(const void* pointer) {
    return (size_t)pointer;
}
DEVICE void share_with_tensor_cores() {}
template <class Operands>
DEVICE void begin_warpgroup(float (&)[16][4], Operands&) {}
DEVICE void commit_warpgroup() {}
template <int PENDING>
DEVICE void await_warpgroup(float (&)[16][4]) {}
__attribute__((noinline)) static void warpgroup_mma(float (&c)[16][4], const unsigned (&a)[4], const void* tile,
                                                    int k) {
    if ((size_t)tile % 1024)
        fault = "a warpgroup's tile was not aligned";
    struct Left {
        unsigned pairs[4];
    };
    const Left* row = exchange(Left{{a[0], a[1], a[2], a[3]}}) + threadIdx.x % 32 / 4 * 4;
    float left[2][16];
    for (int i = 0; i < 32; i++)
        left[i / 16][i % 16] = half_of(row[i % 8 / 2].pairs[i / 16 + i % 16 / 8 * 2], i % 2);
    for (int i = 0; i < 32; i++) {
        int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        for (int col = 0; col < 16; col++) {
            float x =
                half_of(((const unsigned short*)tile)[token * 64 + ((2 * k + col / 8) ^ token % 8) * 8 + col % 8], 0);
            c[i / 2][i % 2] += left[0][col] * x;
            c[i / 2][2 + i % 2] += left[1][col] * x;
        }
    }
}
