// The chunked gated delta rule (WY representation) for prefill, 32 tokens to a chunk. With G the running sum of log
// decays in a chunk and S the state before it:
//   T = (I + strictly_lower(βᵢ kᵢ·kⱼ exp(Gᵢ − Gⱼ)))⁻¹        A = lower(qᵢ·kⱼ exp(Gᵢ − Gⱼ))
//   U = T (β (V − exp(G) K S))        O = exp(G) Q S + A U        S' = exp(G₃₁) S + Kᵀ (exp(G₃₁ − G) U)
// delta_chunk_prepare.cu finds T and A for all chunks at once, delta_chunk_scan.cu walks the chunks, and
// delta_gated_norm.cu normalizes O. Records are laid out as shared memory wants them, with rows padded against bank
// conflicts. Operands are f16: q and k are unit vectors and the rest is no larger than V, so precision matters more
// than range.
#define F16_FRAGMENTS true
#include "linear_attn/delta.cuh"

constexpr int CHUNK = DELTA_CHUNK;
constexpr int KEY_STRIDE = 2 * KEY_DIM + 16;
constexpr int SQUARE_STRIDE = 2 * CHUNK + 16;

struct alignas(16) KeyRecord {
    u8 q[CHUNK * KEY_STRIDE], k[CHUNK * KEY_STRIDE];
};

struct alignas(16) ChunkMatrices {
    u8 t[CHUNK * SQUARE_STRIDE], a[CHUNK * SQUARE_STRIDE];
    float beta[CHUNK], decay_so_far[CHUNK], decay_to_come[CHUNK];
};

// A run is the tokens of a column that one lane has in an MMA's results. It takes 16 bytes.
constexpr int RUN = 8;
constexpr int RUNS = CHUNK / RUN;
DEVICE int run_token(int run, int i) {
    return i / 2 * 8 + 2 * run + i % 2;
}

struct ValueRecord {
    ChunkMatrices matrices;
    // V in f16, and then O in bf16 in its place.
    uint4 values[RUNS][VALUE_DIM];
};

DEVICE KeyRecord* key_record(const DeltaArgs& args, const Sequence& sequence, u32 chunk, u32 key_head) {
    return (KeyRecord*)args.key_records + (u64)(sequence.first_chunk + chunk) * args.key_heads + key_head;
}
DEVICE ValueRecord* value_record(const DeltaArgs& args, const Sequence& sequence, u32 chunk, u32 head) {
    return (ValueRecord*)args.value_records + (u64)(sequence.first_chunk + chunk) * args.value_heads + head;
}
