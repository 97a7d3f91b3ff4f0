// The instructions and library functions under hip.cuh, which itself runs unchanged. It follows fibers.h.
// Lanes and fragments are laid out as in AMD's manuals for RDNA 3, RDNA 4 and CDNA 2.

// Follows the kernel. Its two arguments lie as in a launch's buffer.
#define EXPORT_KERNEL(name)                                                                  \
    template <class Args>                                                                    \
    static void enter(void (*run)(Args, unsigned long long*), const void* args) {            \
        run(*(const Args*)args, ((unsigned long long* const*)args)[(sizeof(Args) + 7) / 8]); \
    }                                                                                        \
    template <class Args>                                                                    \
    constexpr size_t size_of(void (*)(Args, unsigned long long*)) {                          \
        return sizeof(Args);                                                                 \
    }                                                                                        \
    static void enter(const void* args) {                                                    \
        enter(spillway::name, args);                                                         \
    }                                                                                        \
    static int max_threads() {                                                               \
        return spillway::MAX_THREADS;                                                        \
    }                                                                                        \
    extern "C" const size_t args_bytes = size_of(spillway::name);

#define INSTRUCTION static inline
#define WAVE_LANE (threadIdx.x % wave_size)

INSTRUCTION unsigned __builtin_amdgcn_workitem_id_x() {
    return threadIdx.x;
}
INSTRUCTION unsigned __builtin_amdgcn_workgroup_id_x() {
    return blockIdx.x;
}
INSTRUCTION unsigned __builtin_amdgcn_workgroup_id_y() {
    return blockIdx.y;
}
INSTRUCTION unsigned __builtin_amdgcn_workgroup_id_z() {
    return blockIdx.z;
}

#define LIBRARY extern "C" __attribute__((visibility("hidden")))
LIBRARY unsigned long __ockl_get_local_size(unsigned) {
    return blockDim.x;
}
LIBRARY unsigned long __ockl_get_num_groups(unsigned side) {
    return side == 0 ? gridDim.x : side == 1 ? gridDim.y : gridDim.z;
}
LIBRARY unsigned long __ockl_steadyctr_u64() {
    return clock_nanoseconds() / 10;
}
LIBRARY float __ocml_exp_f32(float x) {
    return __builtin_expf(x);
}
LIBRARY float __ocml_native_exp_f32(float x) {
    return __builtin_expf(x);
}
LIBRARY float __ocml_exp2_f32(float x) {
    return __builtin_exp2f(x);
}
LIBRARY float __ocml_log_f32(float x) {
    return __builtin_logf(x);
}
LIBRARY float __ocml_log2_f32(float x) {
    return __builtin_log2f(x);
}
LIBRARY float __ocml_log1p_f32(float x) {
    return __builtin_log1pf(x);
}
LIBRARY float __ocml_sin_f32(float x) {
    return __builtin_sinf(x);
}
LIBRARY float __ocml_cos_f32(float x) {
    return __builtin_cosf(x);
}
LIBRARY float __ocml_rsqrt_f32(float x) {
    return 1 / __builtin_sqrtf(x);
}

// Arithmetic

INSTRUCTION float __builtin_amdgcn_rcpf(float x) {
    return 1 / x;
}
INSTRUCTION unsigned __builtin_amdgcn_alignbit(unsigned high, unsigned low, unsigned by) {
    return ((unsigned long long)high << 32 | low) >> by % 32;
}
INSTRUCTION unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
    unsigned bytes = 0;
    if (selectors & 0xf8f8f8f8)
        fault = "a byte selector asked for a sign or a constant";
    for (int i = 0; i < 32; i += 8)
        bytes |= (((unsigned long long)high << 32 | low) >> 8 * (selectors >> i & 7) & 0xff) << i;
    return bytes;
}

typedef float Floats2 __attribute__((vector_size(8)));
typedef float Floats4 __attribute__((vector_size(16)));
typedef float Floats8 __attribute__((vector_size(32)));

// OCP's E4M3, as on RDNA 4.
static float fp8_value(unsigned code) {
    unsigned exponent = code >> 3 & 15;
    unsigned mantissa = code & 7;
    float size =
        (code & 0x7f) == 0x7f ? __builtin_nanf("") : (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
    return code & 0x80 ? -size : size;
}
INSTRUCTION Floats2 __builtin_amdgcn_cvt_pk_f32_fp8(unsigned codes, bool upper) {
    return Floats2{fp8_value(codes >> 16 * upper), fp8_value(codes >> (16 * upper + 8))};
}

// Memory

#define __HIP_MEMORY_SCOPE_AGENT 0
#define __hip_atomic_fetch_add(at, value, order, scope) \
    ({                                                  \
        auto old = *(at);                               \
        *(at) += value;                                 \
        old;                                            \
    })
#define __hip_atomic_fetch_max(at, value, order, scope) (*(at) = *(at) > value ? *(at) : value)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(scope[0] ? __ATOMIC_RELAXED : order)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_s_sleep(time) sched_yield()
template <class T>
INSTRUCTION T __builtin_nontemporal_load(const T* from) {
    T value;
    if ((size_t)from % sizeof(T))
        fault = "a 16-byte access was not aligned";
    memcpy(&value, (const char*)from, sizeof(T));
    return value;
}

// Barriers and exchanges

// A wave counts once at a barrier, so each place in the code is told apart, as the hardware's program counter would.
// `-fno-thread-jumps` keeps the compiler from copying one such place into two branches.
__attribute__((noipa)) static void __builtin_amdgcn_s_barrier() {
    SELF.barrier = (size_t)__builtin_return_address(0);
    pause_at(AT_BLOCK_BARRIER);
}

INSTRUCTION unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned sum) {
    return sum + __builtin_popcount(WAVE_LANE < 32 ? mask & ((1u << WAVE_LANE) - 1) : mask);
}
INSTRUCTION unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned sum) {
    return sum + (WAVE_LANE < 32 ? 0 : __builtin_popcount(mask & ((1u << WAVE_LANE % 32) - 1)));
}

// The values of a wave's lanes. Two sets alternate, so that one barrier is enough.
template <class T>
struct Posted {
    T value;
    unsigned turn;
};
template <class T>
INSTRUCTION const Posted<T>* exchange(const T& value) {
    static Posted<T> posted[2][64];
    Posted<T>* set = posted[turn % 2];
    set[WAVE_LANE] = {value, turn};
    pause_at(AT_WARP_BARRIER);
    return set;
}
template <class T>
INSTRUCTION const T& of_lane(const Posted<T>* set, unsigned lane) {
    if (set[lane].turn != turn - 1)
        fault = "a lane was read that is not active";
    return set[lane].value;
}
__attribute__((noinline)) static unsigned __builtin_amdgcn_ds_bpermute(unsigned address, unsigned value) {
    return of_lane(exchange(value), address / 4 % wave_size);
}
INSTRUCTION unsigned __builtin_amdgcn_readfirstlane(unsigned value) {
    return of_lane(exchange(value), 0);
}

// Matrix cores. Lane l has N values of row l % 16 of A, and the same of column l % 16 of B.

template <int N>
struct Operands {
    float a[N], b[N];
};
template <int N, class Vector>
INSTRUCTION const Posted<Operands<N>>* post_operands(const Vector& a, const Vector& b, unsigned wave) {
    static_assert(sizeof(Vector) == 2 * N);
    if (wave != wave_size)
        fault = "a matrix instruction was for the other wave size";
    Operands<N> mine;
    for (int i = 0; i < N; i++) {
        mine.a[i] = __builtin_bit_cast(float, a[i] << 16);
        mine.b[i] = __builtin_bit_cast(float, b[i] << 16);
    }
    return exchange(mine);
}
// The lanes from `first` to `end` hold the whole depth.
template <int N>
INSTRUCTION float product_at(const Posted<Operands<N>>* all, unsigned row, unsigned first, unsigned end) {
    float sum = 0;
    for (unsigned lanes = first; lanes < end; lanes += 16) {
        const float* a = of_lane(all, lanes + row).a;
        const float* b = of_lane(all, lanes + WAVE_LANE % 16).b;
        for (int i = 0; i < N; i++)
            sum += a[i] * b[i];
    }
    return sum;
}

// Each half of the wave has both operands whole. The lower one gets the even rows.
template <class V>
__attribute__((noinline)) static Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(const V& a, const V& b,
                                                                                     Floats8 c) {
    auto all = post_operands<16>(a, b, 32);
    if (memcmp(&of_lane(all, WAVE_LANE), &of_lane(all, WAVE_LANE ^ 16), sizeof(Operands<16>)))
        fault = "the halves of a wave differ";
    for (int i = 0; i < 8; i++)
        c[i] += product_at(all, 2 * i + WAVE_LANE / 16, 0, 16);
    return c;
}
// Each half has half of the depth, and gets eight consecutive rows.
template <class V>
__attribute__((noinline)) static Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(const V& a, const V& b,
                                                                                           Floats8 c) {
    auto all = post_operands<8>(a, b, 32);
    for (int i = 0; i < 8; i++)
        c[i] += product_at(all, WAVE_LANE / 16 * 8 + i, 0, 32);
    return c;
}
// Each quarter has a quarter of the depth, and gets four consecutive rows.
template <class V>
__attribute__((noinline)) static Floats4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(const V& a, const V& b, Floats4 c,
                                                                                   int, int, int) {
    auto all = post_operands<4>(a, b, 64);
    for (int i = 0; i < 4; i++)
        c[i] += product_at(all, WAVE_LANE / 16 * 4 + i, 0, 64);
    return c;
}
