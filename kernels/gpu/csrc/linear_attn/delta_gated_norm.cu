// Chunked gated delta rule, last pass: the gated RMSNorm of a chunk's results for one head. A warp takes one run of
// tokens.
#include "linear_attn/delta_chunks.cuh"

constexpr int HELD = VALUE_DIM / 32;

KERNEL(delta_gated_norm, 32 * RUNS, 1, DeltaArgs) {
    pdl_begin();
    Sequence sequence = args.sequences[blockIdx.z];
    u32 head = blockIdx.y;
    u32 first = blockIdx.x * CHUNK;
    if (first >= sequence.rows)
        return;
    const ValueRecord* record = value_record(args, sequence, blockIdx.x, head);
    uint4 runs[HELD];
    float norm[HELD], z[RUN][HELD];
    UNROLL
    for (int i = 0; i < HELD; i++) {
        runs[i] = record->values[WARP][32 * i + LANE];
        norm[i] = args.norm[32 * i + LANE];
    }
    UNROLL
    for (int t = 0; t < RUN; t++) {
        const float* row = input_row(args, sequence, min(first + run_token(WARP, t), sequence.rows - 1));
        UNROLL
        for (int i = 0; i < HELD; i++)
            z[t][i] = z_of(args, row, head)[32 * i + LANE];
    }
    UNROLL
    for (int t = 0; t < RUN; t++) {
        float result[HELD];
        float squares = 0;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            result[i] = t % 2 ? high_value(word(runs[i], t / 2)) : low_value(word(runs[i], t / 2));
            squares += result[i] * result[i];
        }
        float factor = output_factor(args, warp_sum(squares));
        u32 token = first + run_token(WARP, t);
        bf16* out = output_of(args, sequence, token, head) + LANE;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            bf16 gated = to_bf16(result[i] * factor * norm[i] * output_gate(args, z[t][i]));
            if (token < sequence.rows)
                out[32 * i] = gated;
        }
    }
}
