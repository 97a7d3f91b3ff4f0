// Vectorized loads, stores and arithmetic.

// VECTOR consecutive values, which a thread handles at a time.

struct Values {
    float at[VECTOR];
};

DEVICE Values load_f32(const float* from) {
#if VECTOR == 4
    float4 v = *(const float4*)from;
    return {{v.x, v.y, v.z, v.w}};
#else
    return {{*from}};
#endif
}

DEVICE Values load_from_host(const float* from) {
#if VECTOR == 4
    uint4 v = load_fresh(from);
    return {{__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)}};
#else
    return {{*(const volatile float*)from}};
#endif
}

DEVICE Values load_bf16(const bf16* from) {
#if VECTOR == 4
    uint2 v = *(const uint2*)from;
    return {{low_value(v.x), high_value(v.x), low_value(v.y), high_value(v.y)}};
#else
    return {{bf16_value(*from)}};
#endif
}

DEVICE void store(float* to, const Values& v) {
#if VECTOR == 4
    *(float4*)to = make_float4(v.at[0], v.at[1], v.at[2], v.at[3]);
#else
    *to = v.at[0];
#endif
}

DEVICE void store(bf16* to, const Values& v) {
#if VECTOR == 4
    *(uint2*)to = make_uint2(pack_bf16(v.at[0], v.at[1]), pack_bf16(v.at[2], v.at[3]));
#else
    *to = to_bf16(v.at[0]);
#endif
}

DEVICE void add_scaled(Values& sum, const Values& v, float scale) {
    UNROLL
    for (int i = 0; i < VECTOR; i++)
        sum.at[i] += scale * v.at[i];
}

DEVICE float dot(const Values& a, const Values& b) {
    float sum = 0;
    UNROLL
    for (int i = 0; i < VECTOR; i++)
        sum += a.at[i] * b.at[i];
    return sum;
}

// a · b · factor, value by value.
DEVICE Values times(Values a, const Values& b, float factor = 1) {
    UNROLL
    for (int i = 0; i < VECTOR; i++)
        a.at[i] *= factor * b.at[i];
    return a;
}
