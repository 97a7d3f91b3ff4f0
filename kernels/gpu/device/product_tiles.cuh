// What the many-token products share: rescaling between blocks of columns, and wide stores.

// Sums are kept in units of the current block's scale, so that scaled weights need no second set of accumulators.
// A scale too small to divide by is raised; its weights stay far below anything f32 sums can show.
DEVICE float usable_scale(const WeightRow& row, u32 col) {
    float scale = scale_at(row, col);
    return fabsf(scale) < 1e-20f ? 1e-20f : scale;
}

// Stores COUNT consecutive results of one token, as vectors where alignment allows.
template <int COUNT> DEVICE void emit_run(const ProductArgs& args, u32 output_row, u32 row, const float (&sums)[COUNT]) {
    if (row + COUNT > args.rows || ((u64)args.out | args.out_stride * 2) % 16) {
        UNROLL for (int i = 0; i < COUNT; i++) emit(args, output_row, row + i, sums[i]);
        return;
    }
    u64 index = (u64)output_row * args.out_stride + row;
    UNROLL for (int i = 0; i < COUNT; i += 4) {
        float v[4];
        UNROLL for (int j = 0; j < 4; j++) v[j] = finish(args, row + i + j, sums[i + j]);
        if (args.store == STORE_BF16) {
            *(uint2*)((bf16*)args.out + index + i) = make_uint2(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]));
            continue;
        }
        float4* out = (float4*)((float*)args.out + index + i);
        float4 old = args.store == STORE_ADD ? *out : make_float4(0, 0, 0, 0);
        *out = make_float4(old.x + v[0], old.y + v[1], old.z + v[2], old.w + v[3]);
    }
}
