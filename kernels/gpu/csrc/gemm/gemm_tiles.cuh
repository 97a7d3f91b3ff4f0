// What the GEMMs on NVIDIA's bf16 tensor cores share: addressing, rescaling between blocks of columns, and the
// epilogue.
#include "gemm/block_scales.cuh"

// Copies of weights are addressed in vectors of 16 bytes from their matrix's start, which takes half the registers of
// pointers. A gate and an up may lie any distance apart.
DEVICE const uint4* matrix_vectors(const GemmArgs& args, const Work& work, bool second) {
    return (const uint4*)(work.weights + PART(second, weights));
}
// Rows past the end wrap round. If they all repeated the last, every block would queue for the same line of L2.
DEVICE u32 row_vector(const GemmArgs& args, u32 row) {
    return (row < args.rows ? row : row % args.rows) * (args.cols / VECTOR_COLS);
}

template <int TILES_N>
DEVICE void rescale(float (*sums)[4], const float (&ratios)[2]) {
    UNROLL
    for (int i = 0; i < 4 * TILES_N; i++)
        sums[i / 4][i % 4] *= ratios[i / 2 % 2];
}

template <int RUN>
DEVICE void store_run(bf16* out, const float (&run)[RUN]) {
    if constexpr (RUN == 1)
        *out = to_bf16(run[0]);
    if constexpr (RUN == 2)
        *(u32*)out = pack_bf16(run[0], run[1]);
    UNROLL
    for (int i = 0; i + 4 <= RUN; i += 4)
        *(uint2*)(out + i) = make_uint2(pack_bf16(run[i], run[i + 1]), pack_bf16(run[i + 2], run[i + 3]));
}

template <bool ADDS, int RUN>
DEVICE void store_run(float* out, const float (&run)[RUN]) {
    auto store = [](auto* to, auto values) {
        if (ADDS)
            add_to(to, values);
        else
            *to = values;
    };
    if constexpr (RUN == 2)
        store((float2*)out, make_float2(run[0], run[1]));
    UNROLL
    for (int i = 0; i + 4 <= RUN; i += 4)
        store((float4*)(out + i), make_float4(run[i], run[i + 1], run[i + 2], run[i + 3]));
}

// Stores a lane's results. Its rows were dealt out so that for each token it has a run of consecutive results from
// `row` on: each of its TILES_M tiles gives two, or with GLU one. `outputs` are the tokens' output rows.
template <int TILES_M, int TILES_N>
DEVICE void emit_tiles(const GemmArgs& args, const Work& work, const float (&sums)[TILES_M][TILES_N][4],
                       const Scales& scales, const u32* outputs, int tokens, u32 row) {
    constexpr int RUN = GLU ? TILES_M : 2 * TILES_M;
    Affine affines[TILES_M][2];
    UNROLL
    for (int i = 0; i < 2 * TILES_M; i++) {
        affines[i / 2][i % 2] = affine_of(args, work, GLU && i % 2, row + (GLU ? i / 2 : i));
        affines[i / 2][i % 2].scale *= scales.current[i % 2];
    }
    // Tokens are taken 64 at a time. All but the store is pinned before its condition, which then needs no branch.
    auto each_token = [&](float scale, auto store) {
        UNROLL
        for (int first = 0; first < TILES_N; first += 8) {
            if (8 * first >= tokens)
                break;
            auto offset = [&](int i) { return (first + i / 2) * 8 + i % 2; };
            u32 rows[16];
            UNROLL
            for (int i = 0; i < 16; i++)
                rows[i] = outputs[LANE % 4 * 2 + offset(i)];
            UNROLL
            for (int i = 0; i < 16; i++) {
                float run[RUN];
                UNROLL
                for (int m = 0; m < TILES_M; m++) {
                    float upper = affines[m][0](sums[m][first + i / 2][i % 2]);
                    float lower = affines[m][1](sums[m][first + i / 2][2 + i % 2]);
                    if (GLU)
                        run[m] = activate(args, upper, lower) * scale;
                    else {
                        run[2 * m % RUN] = activate(args, upper) * scale;
                        run[(2 * m + 1) % RUN] = activate(args, lower) * scale;
                    }
                }
                pin(rows[i]);
                UNROLL
                for (int j = 0; j < RUN; j++)
                    pin(run[j]);
                if (offset(i) < tokens - LANE % 4 * 2)
                    store(rows[i], run);
            }
        }
    };
    if (row >= args.rows)
        return;
    bool is_bf16 = GLU || args.store == STORE_BF16;
    u32 size = is_bf16 ? 2 : 4;
    u8* start = args.out + row * size;
    u32 stride = args.out_stride * size;
    pin(start);
    assume_global(start);
    auto place = [&](u32 output) { return start + (u64)output * stride; };
    if (RUN > 1 && (row + RUN > args.rows || ((u64)start | stride) & (min(RUN, 4) * size - 1))) {
        each_token(1.0f, [&](u32 output, const float (&run)[RUN]) {
            UNROLL
            for (int i = 0; i < RUN; i++)
                emit_activated(args, output, row + i, run[i]);
        });
    } else if (is_bf16) {
        each_token(args.scale, [&](u32 output, const float (&run)[RUN]) { store_run((bf16*)place(output), run); });
    } else if (args.store == STORE_ADD) {
        each_token(args.scale,
                   [&](u32 output, const float (&run)[RUN]) { store_run<true>((float*)place(output), run); });
    } else {
        each_token(args.scale,
                   [&](u32 output, const float (&run)[RUN]) { store_run<false>((float*)place(output), run); });
    }
}
