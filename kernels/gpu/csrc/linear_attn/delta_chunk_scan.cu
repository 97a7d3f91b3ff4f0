// Chunked gated delta rule, second pass: the state's recurrence over a sequence's chunks. A warp keeps 16 columns of a
// head's state, transposed, in its accumulators, and needs nothing from other warps. All matmuls are therefore
// transposed too: results are [column][token]. The time is that of one warp's chain of instructions, so as many warps
// again do nothing but fetch the records.
#include "linear_attn/delta_chunks.cuh"
#include "platform/mma_fragments.cuh"

constexpr int COLUMNS = 16 * WARPS;
// Of each kind.
constexpr int THREADS = 32 * WARPS;

struct Stage {
    KeyRecord keys;
    ChunkMatrices matrices;
    uint4 values[RUNS][COLUMNS + 2];
};

template <class T>
DEVICE void fetch_record(T* to, const T* from, u32 thread) {
    UNROLL
    for (u32 i = 0; i < sizeof(T) / 16; i += THREADS) {
        if (i + thread < sizeof(T) / 16)
            copy_async((uint4*)to + i + thread, (const uint4*)from + i + thread);
    }
}

// Each chunk's stage is ready at a barrier of the block, which also frees the stage before it.
DEVICE void fetch_chunks(const DeltaArgs& args, const Sequence& sequence, Stage* stages, u32 chunks) {
    u32 thread = threadIdx.x % THREADS;
    u32 head = blockIdx.y;
    u32 key_head = key_head_of(args, head);
    for (u32 chunk = 0; chunk < chunks + STAGES - 1; chunk++) {
        if (chunk >= STAGES - 1) {
            await_copies<STAGES - 2>();
            __syncthreads();
        }
        if (chunk < chunks) {
            Stage& stage = stages[chunk % STAGES];
            const ValueRecord* record = value_record(args, sequence, chunk, head);
            fetch_record(&stage.keys, key_record(args, sequence, chunk, key_head), thread);
            fetch_record(&stage.matrices, &record->matrices, thread);
            UNROLL
            for (u32 n = 0, i = thread; n < RUNS * COLUMNS / THREADS; n++, i += THREADS)
                copy_async(&stage.values[i / COLUMNS][i % COLUMNS],
                           &record->values[i / COLUMNS][blockIdx.x * COLUMNS + i % COLUMNS]);
        }
        commit_copies();
    }
}

// out += in · squareᵀ, for a lower-triangular square.
DEVICE void multiply_lower(float (&out)[4][4], const float (&in)[4][4], const u8* square) {
    UNROLL
    for (int k = 0; k < 2; k++) {
        Fragment a = as_left(in + 2 * k);
        UNROLL
        for (int n = k; n < 2; n++)
            multiply_by_rows(out + 2 * n, a, square + 16 * n * SQUARE_STRIDE + 32 * k, SQUARE_STRIDE);
    }
}

// Where element i of a lane's results lies.
DEVICE int across(int i) {
    return i / 4 * 8 + FRAGMENT_COLUMN + i % 2;
}
DEVICE int down(int i) {
    return 16 * WARP + FRAGMENT_ROW + i / 2 % 2 * 8;
}

KERNEL(delta_chunk_scan, 2 * THREADS, 1, DeltaArgs) {
    DYNAMIC_SHARED(shared);
    Stage* stages = (Stage*)shared;
    pdl_begin();
    Sequence sequence = args.sequences[blockIdx.z];
    u32 head = blockIdx.y;
    u32 first_column = blockIdx.x * COLUMNS;
    u32 chunks = divide_up(sequence.rows, CHUNK);
    if (threadIdx.x >= THREADS)
        return fetch_chunks(args, sequence, stages, chunks);

    float state[KEY_DIM / 8][4];
    const float* from = matrix_in(args, sequence.state_from, head) + first_column * KEY_DIM;
    UNROLL
    for (int i = 0; i < KEY_DIM / 2; i++)
        state[i / 4][i % 4] = sequence.position ? from[down(i) * KEY_DIM + across(i)] : 0.0f;
    auto store = [&](u64 slot) {
        float* to = matrix_in(args, slot, head) + first_column * KEY_DIM;
        UNROLL
        for (int i = 0; i < KEY_DIM / 2; i++)
            to[down(i) * KEY_DIM + across(i)] = state[i / 4][i % 4];
    };

    for (u32 chunk = 0; chunk < chunks; chunk++) {
        u64 snapshot = snapshot_after(sequence, (chunk + 1) * CHUNK);
        __syncthreads();
        const Stage& stage = stages[chunk % STAGES];
        const ChunkMatrices& matrices = stage.matrices;

        float wanted[4][4] = {};
        float out[4][4] = {};
        float update[4][4] = {};
        UNROLL
        for (int k = 0; k < KEY_DIM / 16; k++) {
            Fragment a = as_left(state + 2 * k);
            UNROLL
            for (int n = 0; n < 2; n++) {
                multiply_by_rows(wanted + 2 * n, a, stage.keys.k + 16 * n * KEY_STRIDE + 32 * k, KEY_STRIDE);
                multiply_by_rows(out + 2 * n, a, stage.keys.q + 16 * n * KEY_STRIDE + 32 * k, KEY_STRIDE);
            }
        }
        uint4 runs[2] = {stage.values[FRAGMENT_COLUMN / 2][down(0)], stage.values[FRAGMENT_COLUMN / 2][down(2)]};
        UNROLL
        for (int i = 0; i < 16; i++) {
            float decay = matrices.decay_so_far[across(i)];
            float value = half_value(word(runs[i / 2 % 2], i / 4) >> i % 2 * 16);
            wanted[i / 4][i % 4] = matrices.beta[across(i)] * (value - decay * wanted[i / 4][i % 4]);
            out[i / 4][i % 4] *= decay;
        }
        multiply_lower(update, wanted, matrices.t);
        multiply_lower(out, update, matrices.a);

        UNROLL
        for (int i = 0; i < 16; i++)
            update[i / 4][i % 4] *= matrices.decay_to_come[across(i)];
        float decay = matrices.decay_so_far[CHUNK - 1];
        UNROLL
        for (int i = 0; i < KEY_DIM / 2; i++)
            state[i / 4][i % 4] *= decay;
        UNROLL
        for (int k = 0; k < 2; k++) {
            Fragment a = as_left(update + 2 * k);
            UNROLL
            for (int n = 0; n < KEY_DIM / 16; n++)
                multiply_by_columns(state + 2 * n, a, stage.keys.k + 16 * k * KEY_STRIDE + 32 * n, KEY_STRIDE);
        }
        ValueRecord* record = value_record(args, sequence, chunk, head);
        UNROLL
        for (int i = 0; i < 4; i += 2) {
            auto pair = [&](int n) { return pack_bf16(out[n][i], out[n][i + 1]); };
            record->values[FRAGMENT_COLUMN / 2][first_column + down(i)] =
                make_uint4(pair(0), pair(1), pair(2), pair(3));
        }
        if (snapshot)
            store(snapshot);
    }
    store(sequence.state_to);
}
