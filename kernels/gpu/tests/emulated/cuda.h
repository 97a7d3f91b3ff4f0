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
typedef unsigned Words __attribute__((vector_size(16)));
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
#define fast_exp2 __builtin_exp2f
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
DEVICE unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
    auto half = [&](int i) {
        float sum = __builtin_fmaf(half_of(a, i), half_of(b, i), half_of(c, i));
        unsigned bits = __float_as_uint(sum);
        return sum != sum ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return half(0) | half(1) << 16;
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
DEVICE void add_to(float2* at, float2 v) {
    *at = {at->x + v.x, at->y + v.y};
}
DEVICE void __threadfence_system() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
template <bool EARLY_LOADS = false>
DEVICE void keep_order() {}
DEVICE void settle(float&) {}
DEVICE void pdl_wait() {}
DEVICE void pdl_launch_dependents() {}
DEVICE void await_flag(const unsigned* flag, unsigned wanted) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) < wanted)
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
DEVICE void assume_global(const void*) {}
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

template <bool BY_ROWS>
__attribute__((noinline)) static void quad_pair_mma(float (&left)[4], float (&right)[4], unsigned a0, unsigned a1,
                                                    unsigned b0, unsigned b1) {
    struct Operands {
        float a[4], b[4];
    } mine;
    for (int i = 0; i < 4; i++) {
        mine.a[i] = half_value((i < 2 ? a0 : a1) >> i % 2 * 16);
        mine.b[i] = half_value((i < 2 ? b0 : b1) >> i % 2 * 16);
    }
    int lane = threadIdx.x % 32;
    const Operands* all = exchange(mine);
    auto member = [&](int index) -> const Operands& { return all[(lane & 12) + index % 4 + index / 4 * 16]; };
    for (int i = 0; i < 8; i++) {
        int row = (lane & 1) + (i & 2) + lane / 16 * 4;
        int col = (i & 4) + (lane & 2) + (i & 1);
        for (int k = 0; k < 4; k++)
            (i < 4 ? left : right)[i % 4] +=
                member(row).a[k] * (BY_ROWS ? member(k + col / 4 * 4).b[col % 4] : member(col).b[k]);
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

// Hopper

template <int COUNT>
DEVICE void lower_registers() {}
template <int COUNT>
DEVICE void raise_registers() {}

struct Mbarrier {
    unsigned short count, arrived;
    unsigned phase;
};
DEVICE void init_mbarrier(unsigned long long* barrier, unsigned count) {
    *(Mbarrier*)barrier = {(unsigned short)count, 0, 0};
}
DEVICE void arrive(unsigned long long* barrier) {
    Mbarrier& state = *(Mbarrier*)barrier;
    if (++state.arrived == state.count)
        state = {state.count, 0, state.phase + 1};
}
template <bool WHOLE_LINE = false>
DEVICE void copy_to_address(unsigned to, const uint4* from) {
    copy_async(dynamic_shared + to, from);
}
DEVICE void arrive_after_copies(unsigned long long* barrier) {
    commit_copies();
    await_copies<0>();
    arrive(barrier);
}
DEVICE void store_bulk(void* to, const void* from, unsigned bytes) {
    require_aligned((const void*)((size_t)to | (size_t)from | bytes));
    memcpy(to, from, bytes);
}
DEVICE void load_bulk(void* to, const void* from, unsigned bytes, unsigned long long* barrier) {
    if (bytes)
        store_bulk(to, from, bytes);
    arrive(barrier);
}
// It lets the other warps run as a block's barrier does, so a kernel may have none of those after its first wait.
DEVICE void await_phase(unsigned long long* barrier, unsigned parity) {
    for (int tries = 0; ((Mbarrier*)barrier)->phase % 2 == parity; tries++) {
        if (tries == 1000)
            fault = "an mbarrier's phase never ended";
        __syncthreads();
    }
}

// WGMMA finishes at once here.
DEVICE unsigned shared_address(const void* pointer) {
    return (const unsigned char*)pointer - dynamic_shared;
}
template <class T>
DEVICE void pin(T&) {}
DEVICE void share_with_tensor_cores() {}
DEVICE void begin_wgmma() {}
DEVICE void commit_wgmma() {}
template <int PENDING>
DEVICE void await_wgmma() {}

// Element k of row or column n of a descriptor's tile, in the 128-byte swizzle.
DEVICE float described(unsigned long long descriptor, bool by_columns, int n, int k) {
    auto field = [&](int first_bit) { return 16 * (unsigned)(descriptor >> first_bit & 0x3fff); };
    unsigned at = field(0) + (by_columns ? n / 64 * field(16) + n % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                         : n / 8 * field(32) + n % 8 * 128 + 2 * k);
    return half_of(*(const unsigned short*)(dynamic_shared + (at ^ at / 128 % 8 * 16)), 0);
}
__attribute__((noinline)) static void add_products(float (*c)[4], const float (&left)[2][16], unsigned long long b,
                                                   bool by_columns, int columns) {
    if (b >> 62 != 1)
        fault = "a descriptor asked for another swizzle";
    for (int i = 0; i < columns / 4; i++) {
        for (int k = 0; k < 16; k++) {
            float x = described(b, by_columns, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
            c[i / 2][i % 2] += left[0][k] * x;
            c[i / 2][2 + i % 2] += left[1][k] * x;
        }
    }
}
template <int N, bool BY_COLUMNS = false>
__attribute__((noinline)) static void wgmma(float (*c)[4], const unsigned (&a)[4], unsigned long long b) {
    const uint4* row = exchange(uint4{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
    float left[2][16];
    for (int i = 0; i < 32; i++)
        left[i / 16][i % 16] = half_of(((const unsigned*)(row + i % 8 / 2))[i / 16 + i % 16 / 8 * 2], i % 2);
    add_products(c, left, b, BY_COLUMNS, N);
}
template <bool ADDS>
__attribute__((noinline)) static void wgmma_from_shared(float (*c)[4], unsigned long long a, unsigned long long b) {
    float left[2][16];
    for (int i = 0; i < 32; i++)
        left[i / 16][i % 16] =
            described(a, false, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 16 * 8, i % 16);
    if (!ADDS)
        memset(c, 0, 8 * sizeof(*c));
    add_products(c, left, b, false, 64);
}
