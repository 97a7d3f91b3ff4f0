// Types, conversions and reductions that every kernel may use.
typedef unsigned char u8;
typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define UNROLL _Pragma("unroll")
#define LANE ((int)threadIdx.x % 32)
#define WARP ((int)threadIdx.x / 32)
#define NEGATIVE_INFINITY __uint_as_float(0xff800000u)
constexpr u32 NONE = ~0u;

DEVICE float bf16_value(u32 bits) {
    return __uint_as_float(bits << 16);
}
DEVICE float low_value(u32 pair) {
    return __uint_as_float(pair << 16);
}
DEVICE float high_value(u32 pair) {
    return __uint_as_float(pair & 0xffff0000u);
}

#ifndef HAS_PACK_BF16
DEVICE u32 round_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 pack_bf16(float low, float high) {
    return round_bf16(low) | round_bf16(high) << 16;
}
#endif
DEVICE bf16 to_bf16(float value) {
    return (bf16)pack_bf16(value, 0);
}

// An FP8 code moved into the fields of a wider float keeps its subnormals, and lacks only the difference in exponent
// bias.
DEVICE float e4m3_value(u32 code) {
    return half_value((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
}

DEVICE u32 word(const uint4& v, int index) {
    return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w;
}
DEVICE u32 divide_up(u32 a, u32 b) {
    return (a + b - 1) / b;
}
DEVICE float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}
DEVICE float silu(float x) {
    return x * sigmoid(x);
}
DEVICE float softplus(float x) {
    return x > 20.0f ? x : log1pf(expf(x));
}

// Maps floats to integers of the same order, and back.
DEVICE u32 ordered(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}
DEVICE float unordered(u32 key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key);
}

DEVICE float shuffle(float value, int lane) {
    return __uint_as_float(shuffle(__float_as_uint(value), lane));
}
DEVICE float shuffle_xor(float value, int mask) {
    return __uint_as_float(shuffle_xor(__float_as_uint(value), mask));
}
DEVICE u64 shuffle_xor(u64 value, int mask) {
    return (u64)shuffle_xor((u32)(value >> 32), mask) << 32 | shuffle_xor((u32)value, mask);
}

// The sum over each aligned group of WIDTH lanes, in all of them.
template <int WIDTH = 32, class T>
DEVICE T warp_sum(T value) {
    UNROLL
    for (int mask = WIDTH / 2; mask; mask /= 2)
        value += shuffle_xor(value, mask);
    return value;
}
DEVICE float warp_max(float value) {
    return unordered(warp_max(ordered(value)));
}
DEVICE u64 warp_max(u64 value) {
    u32 high = warp_max((u32)(value >> 32));
    return (u64)high << 32 | warp_max(value >> 32 == high ? (u32)value : 0u);
}

// Gives lane i of every warp the value of warp i, or `absent`.
template <class T>
DEVICE T across_warps(T value, T absent) {
    __shared__ T values[32];
    __syncthreads();
    if (LANE == 0)
        values[WARP] = value;
    __syncthreads();
    return LANE < (int)blockDim.x / 32 ? values[LANE] : absent;
}
template <class T>
DEVICE T block_sum(T value) {
    return warp_sum(across_warps(warp_sum(value), (T)0));
}
DEVICE u64 block_max(u64 value) {
    return warp_max(across_warps(warp_max(value), (u64)0));
}
DEVICE float block_max(float value) {
    return warp_max(across_warps(warp_max(value), NEGATIVE_INFINITY));
}

// The usual PDL opening of a kernel that has nothing to do early.
DEVICE void pdl_begin() {
    pdl_wait();
    pdl_launch_dependents();
}

// Opens a kernel that is the last of its op. The first kernel of the next op reads nothing that this step writes before
// it waits, so it may start now, and has longer to load its weights.
DEVICE void pdl_launch_next_op() {
    pdl_launch_dependents();
}

// Copies with `threads` threads, keeping enough loads in flight to fill PCIe. Either side may be host memory.
DEVICE void copy_bytes(u8* to, const u8* from, u64 bytes, u32 thread, u32 threads) {
    u64 vectors = ((u64)to | (u64)from) % 16 ? 0 : bytes / 16;
    for (u64 first = thread; first < vectors; first += 4 * threads) {
        uint4 held[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            if (first + i * threads < vectors)
                held[i] = load_fresh(from + 16 * (first + i * threads));
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            if (first + i * threads < vectors)
                ((uint4*)to)[first + i * threads] = held[i];
        }
    }
    for (u64 i = 16 * vectors + thread; i < bytes; i += threads)
        to[i] = ((const volatile u8*)from)[i];
}
