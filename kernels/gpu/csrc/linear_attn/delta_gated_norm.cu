// Chunked gated delta rule, last pass: the gated RMSNorm of a chunk's results for one head. A warp takes four tokens.
#include "linear_attn/delta_chunks.cuh"

KERNEL(delta_gated_norm, 256, 1, DeltaArgs) {
    pdl_begin();
    Sequence sequence = args.sequences[blockIdx.z];
    u32 head = blockIdx.y;
    u32 first = blockIdx.x * CHUNK + 4 * WARP;
    if (first >= sequence.rows)
        return;
    const ValueRecord* record = value_record(args, sequence, blockIdx.x, head);
    float result[4][VALUE_DIM / 32], z[4][VALUE_DIM / 32];
    UNROLL
    for (int t = 0; t < 4; t++) {
        UNROLL
        for (int i = 0; i < VALUE_DIM / 32; i++) {
            result[t][i] = record->values[4 * WARP + t][32 * i + LANE];
            z[t][i] = z_of(args, input_row(args, sequence, min(first + t, sequence.rows - 1)), head)[32 * i + LANE];
        }
    }
    UNROLL
    for (int t = 0; t < 4; t++) {
        if (first + t >= sequence.rows)
            break;
        float squares = 0;
        UNROLL
        for (int i = 0; i < VALUE_DIM / 32; i++)
            squares += result[t][i] * result[t][i];
        float factor = output_factor(args, warp_sum(squares));
        UNROLL
        for (int i = 0; i < VALUE_DIM / 32; i++)
            output_of(args, sequence, first + t, head)[32 * i + LANE] =
                to_bf16(result[t][i] * factor * args.norm[32 * i + LANE] * output_gate(args, z[t][i]));
    }
}
