// The element type of the KV cache: bf16, or with KV_FP8 the codes of E4M3. Kernels compute in bf16 either way, which
// holds every code exactly.
#ifndef KV_FP8
#define KV_FP8 0
#endif

#if KV_FP8
typedef u8 Cached;

// The nearest code, and the even one in a tie, as `spillway_ir::to_e4m3` gives.
DEVICE Cached to_cached(float value) {
    float size = fminf(fabsf(value), 448.0f);
    u32 bits = __float_as_uint(size);
    u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    u32 code = size < 1.0f / 64 ? __float_as_uint(size + 16384.0f) & 0xf : normal;
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
}
DEVICE float cached_value(Cached code) {
    return e4m3_value(code);
}
DEVICE u32 widen_pair(u32 codes) {
    return __float_as_uint(e4m3_value(codes & 0xff)) >> 16 | __float_as_uint(e4m3_value(codes >> 8 & 0xff));
}
// Four or eight neighbouring values, as bf16.
DEVICE uint2 load_four(const Cached* from) {
    u32 codes = *(const u32*)from;
    return make_uint2(widen_pair(codes), widen_pair(codes >> 16));
}
DEVICE uint4 load_eight(const Cached* from) {
    uint2 codes = *(const uint2*)from;
    return make_uint4(widen_pair(codes.x), widen_pair(codes.x >> 16), widen_pair(codes.y), widen_pair(codes.y >> 16));
}
#else
typedef bf16 Cached;

DEVICE Cached to_cached(float value) {
    return to_bf16(value);
}
DEVICE float cached_value(Cached bits) {
    return bf16_value(bits);
}
DEVICE uint2 load_four(const Cached* from) {
    return *(const uint2*)from;
}
DEVICE uint4 load_eight(const Cached* from) {
    return *(const uint4*)from;
}
#endif
