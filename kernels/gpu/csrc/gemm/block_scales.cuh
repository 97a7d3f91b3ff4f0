// FP8 block scaling in a GEMM. Sums are kept in units of the current block's scale, so that scaled weights need no
// second set of accumulators. A scale too small to divide by is raised; its weights stay far below anything f32 sums
// can show.
struct Scales {
    float current[2], next[2];
    const float* rows[2];
};

DEVICE Scales first_scales(const WeightRow& upper, const WeightRow& lower) {
    return {{1, 1}, {scale_at(upper, 0), scale_at(lower, 0)}, {upper.scales, lower.scales}};
}

// On entering the block at `col`, gives the factors that bring the upper and the lower rows' sums into its units.
DEVICE void advance_scales(Scales& scales, float (&ratios)[2], u32 col, u32 cols) {
    UNROLL
    for (int r = 0; r < 2; r++) {
        float scale = fabsf(scales.next[r]) < 1e-20f ? 1e-20f : scales.next[r];
        ratios[r] = __fdividef(scales.current[r], scale);
        scales.current[r] = scale;
        scales.next[r] = scale_at({nullptr, scales.rows[r]}, min(col + SCALE_STEP, cols - 1));
    }
}
