// Split bf16, for weights that are finer than bf16.

// Writes two weights as sums of two bf16 terms each, which holds 16 bits of mantissa: all of an f16's.
DEVICE void split_pair(float first, float second, u32 (&terms)[2]) {
    terms[0] = pack_bf16(first, second);
    terms[1] = pack_bf16(first - low_value(terms[0]), second - high_value(terms[0]));
}
