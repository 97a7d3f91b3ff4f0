// Dynamic scaling of bf16 values into f16, for tensor cores that lack bf16. Values are divided by a power of two, their
// unit, which puts the largest near the top of f16's range. That is exact down to 2⁻²⁸ of the largest, at any
// magnitude.

constexpr float MIN_UNIT = 0x1p-60f;

// The largest magnitude among `top` and eight values. It passes NaN over.
DEVICE float largest_of(float top, const Words& values) {
    UNROLL
    for (int i = 0; i < 4; i++)
        top = fmaxf(top, fmaxf(fabsf(low_value(values[i])), fabsf(high_value(values[i]))));
    return top;
}

// `unit`, or a larger one if `top` would overflow. That leaves room for 16 times as much, so a running unit seldom
// grows.
DEVICE float unit_for(float top, float unit = MIN_UNIT) {
    float binade = __uint_as_float(min(__float_as_uint(top) & 0x7f800000u, 0x7f000000u));
    return binade > unit * 0x1p15f ? binade * 0x1p-11f : unit;
}

DEVICE float reciprocal_unit(float unit) {
    return __uint_as_float(0x7f000000u - __float_as_uint(unit));
}

DEVICE Words to_f16(Words values, float unit) {
    float scale = reciprocal_unit(unit);
    UNROLL
    for (int i = 0; i < 4; i++)
        values[i] = pack_f16(low_value(values[i]) * scale, high_value(values[i]) * scale);
    return values;
}
