// What cuda.cuh and CUDA's built-ins provide, for AMD cards. It needs no header, which saves hiprtc most of its time.
// The host puts this and the kernel in a namespace, so that they also compile where hiprtc insists on its own header.
//
// A warp is always 32 lanes. A wave of 64 holds two, which never exchange values and may take different branches.
#ifndef __shared__
#define __shared__ __attribute__((shared))
#endif
#ifndef __device__
#define __device__ __attribute__((device))
#endif
#pragma clang force_cuda_host_device begin

#define DEVICE static inline __attribute__((always_inline))
// Defines the entry point `name`, which must be its file's name. `ended` is for the profiler.
#define KERNEL(name, threads, blocks, Args)                                                    \
    constexpr int MAX_THREADS = threads;                                                       \
    DEVICE void kernel(const Args& args);                                                      \
    _Pragma("clang force_cuda_host_device end")                                                \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, MAX_THREADS))) void name( \
        const Args args, unsigned long long* ended) {                                          \
        kernel(args);                                                                          \
        if (ended && threadIdx.x == 0)                                                         \
            atomicMax(ended, nanoseconds());                                                   \
    }                                                                                          \
    _Pragma("clang force_cuda_host_device begin")                                              \
    DEVICE void kernel(const Args& args)
extern "C" __attribute__((shared, aligned(16))) unsigned char dynamic_shared[];
#define DYNAMIC_SHARED(name) unsigned char* name = dynamic_shared

// From ROCm's device libraries.
extern "C" {
__device__ unsigned long __ockl_get_local_size(unsigned), __ockl_get_num_groups(unsigned), __ockl_steadyctr_u64();
__device__ float __ocml_exp_f32(float), __ocml_exp2_f32(float), __ocml_native_exp_f32(float), __ocml_log_f32(float),
    __ocml_log2_f32(float), __ocml_log1p_f32(float), __ocml_sin_f32(float), __ocml_cos_f32(float),
    __ocml_rsqrt_f32(float);
}

struct Index {
    unsigned x, y, z;
};
DEVICE Index thread_index() {
    return {__builtin_amdgcn_workitem_id_x(), 0, 0};
}
DEVICE Index block_index() {
    return {__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()};
}
DEVICE Index block_size() {
    return {(unsigned)__ockl_get_local_size(0), 1, 1};
}
DEVICE Index grid_size() {
    return {(unsigned)__ockl_get_num_groups(0), (unsigned)__ockl_get_num_groups(1), (unsigned)__ockl_get_num_groups(2)};
}
#define threadIdx thread_index()
#define blockIdx block_index()
#define blockDim block_size()
#define gridDim grid_size()

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
// Unlike a struct, this is never copied through scratch memory.
typedef unsigned Words __attribute__((vector_size(16)));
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
DEVICE float half_value(unsigned short bits) {
    return __builtin_bit_cast(_Float16, bits);
}
DEVICE int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}
DEVICE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return __builtin_amdgcn_alignbit(high, low, by);
}
// CUDA picks each byte with four bits, and AMD with eight.
DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned pairs = (selectors & 0x77) | (selectors & 0x7700) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

DEVICE float fabsf(float x) {
    return __builtin_fabsf(x);
}
DEVICE float fmaxf(float a, float b) {
    return __builtin_fmaxf(a, b);
}
DEVICE float fminf(float a, float b) {
    return __builtin_fminf(a, b);
}
DEVICE float fmaf(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}
DEVICE float __fdividef(float a, float b) {
    return a * __builtin_amdgcn_rcpf(b);
}
DEVICE float __expf(float x) {
    return __ocml_native_exp_f32(x);
}
DEVICE float expf(float x) {
    return __ocml_exp_f32(x);
}
DEVICE float exp2f(float x) {
    return __ocml_exp2_f32(x);
}
DEVICE float logf(float x) {
    return __ocml_log_f32(x);
}
DEVICE float log2f(float x) {
    return __ocml_log2_f32(x);
}
DEVICE float log1pf(float x) {
    return __ocml_log1p_f32(x);
}
DEVICE float rsqrtf(float x) {
    return __ocml_rsqrt_f32(x);
}
DEVICE void sincosf(float x, float* sine, float* cosine) {
    *sine = __ocml_sin_f32(x);
    *cosine = __ocml_cos_f32(x);
}

// The instruction counts lanes from the start of the wave, in bytes.
DEVICE unsigned shuffle(unsigned value, int lane) {
    unsigned own = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
    return __builtin_amdgcn_ds_bpermute(4 * ((own & 32) | (lane & 31)), value);
}
DEVICE unsigned shuffle_xor(unsigned value, int mask) {
    return shuffle(value, threadIdx.x ^ mask);
}
DEVICE unsigned warp_max(unsigned value) {
    _Pragma("unroll")
    for (int mask = 16; mask; mask /= 2)
        value = max(value, shuffle_xor(value, mask));
    return value;
}

template <class T>
DEVICE T atomicAdd(T* at, T value) {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T>
DEVICE void atomicMax(T* at, T value) {
    __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE void __threadfence_system() {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}

// A wave reaches a barrier as a whole, so both of its warps must take the same one.
DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE int __syncthreads_count(bool vote) {
    __shared__ int count;
    __syncthreads();
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    if (vote)
        atomicAdd(&count, 1);
    __syncthreads();
    return count;
}

// Keeps the compiler from starting all that follows at once, for which there are not enough registers.
template <bool EARLY_LOADS = false>
DEVICE void keep_order() {
    __builtin_amdgcn_sched_barrier(EARLY_LOADS ? 0x24 : 0);
}

// Makes the compiler finish a sum here. It would otherwise wait for its use, and hold all its inputs in registers.
DEVICE void settle(float& sum) {
#ifdef __AMDGCN__
    asm volatile("" : "+v"(sum));
#endif
}

// Kernels of a stream never overlap.
DEVICE void pdl_wait() {}
DEVICE void pdl_launch_dependents() {}

DEVICE unsigned long long nanoseconds() {
    return __ockl_steadyctr_u64() * NANOSECONDS_PER_TICK;
}

// A load of data that is read once. A pointer that came from memory does not say by itself that it is global.
DEVICE uint4 load_streaming(const void* from) {
    Words words = __builtin_nontemporal_load((const __attribute__((address_space(1))) Words*)from);
    return {words[0], words[1], words[2], words[3]};
}

// Kernels prefetch while they wait under PDL, which AMD's cards lack.
DEVICE void prefetch(const void*) {}

// A load of what the host may have just written. Pinned memory is fine-grained, and nearer caches are emptied when a
// kernel starts and in await_flag. A volatile load would wait for the one before it.
DEVICE uint4 load_fresh(const void* from) {
    return load_streaming(from);
}

// Spins until the host has raised a flag to `wanted` or beyond; what it wrote before is then visible.
DEVICE void await_flag(const unsigned* flag, unsigned wanted) {
    while (__atomic_load_n(flag, __ATOMIC_RELAXED) < wanted)
        __builtin_amdgcn_s_sleep(2);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}
