// Mamba2's selective scan, token by token, with the state in registers. A block takes 32 dimensions of a head, and
// eight lanes share each. The recurrence has no reduction in its path, so even one prompt keeps every lane busy. Tokens
// pass through shared memory a tile at a time, while the next tile is on its way to registers.
#include "ssm/mamba.cuh"
#include "state/snapshots.cuh"

constexpr int DIMS = 32;
constexpr int THREADS = 8 * DIMS;
constexpr int QUADS = STATE_DIM / 32;
// Sixteen threads bring each token: its B and C, two of its x, and its dt.
constexpr int TILE = THREADS / 16;

struct Token {
    float4 b_and_c[2][8 * QUADS];
    float x[DIMS], step, decay;
};

struct Share {
    float4 b_or_c[QUADS];
    float2 x;
    float dt;
};

// AMD's compiler keeps a vector that is copied whole in memory.
DEVICE void assign(float4& to, const float4& from) {
    to = make_float4(from.x, from.y, from.z, from.w);
}

KERNEL(mamba_scan, THREADS, 2, MambaArgs) {
    __shared__ Token tile[TILE];
    __shared__ float results[TILE][DIMS];
    u32 head = blockIdx.y;
    u32 first_column = head * args.head_dim + blockIdx.x * DIMS;
    u32 dim = threadIdx.x / 8;
    u32 part = threadIdx.x % 8;
    Sequence sequence = args.sequences[blockIdx.z];
    if (sequence.offset)
        return pdl_wait();
    auto state_of = [&](u64 slot) { return (float4*)state_in(args, slot, first_column + dim) + part; };
    float4 state[QUADS] = {};
    UNROLL
    for (int i = 0; i < QUADS; i++) {
        if (sequence.position)
            assign(state[i], state_of(sequence.state_from)[8 * i]);
    }
    auto store = [&](u64 slot) {
        UNROLL
        for (int i = 0; i < QUADS; i++)
            assign(state_of(slot)[8 * i], state[i]);
    };

    u32 brought = threadIdx.x / 16;
    u32 pair = threadIdx.x % 16 * 2;
    bool of_c = dim % 2;
    u32 start = group_start(args, head, of_c);
    // Past the last token, that one repeats.
    Share share;
    auto load = [&](u32 first) {
        u32 row = sequence.first_row + min(first + brought, sequence.rows - 1);
        const float* mixed = mixed_row(args, row);
        UNROLL
        for (int i = 0; i < QUADS; i++)
            assign(share.b_or_c[i], ((const float4*)(mixed + start))[8 * i + part]);
        share.x = *(const float2*)(mixed + first_column + pair);
        share.dt = dt_of(args, row, head);
    };
    float rate = args.decay[head];
    float bias = args.dt_bias[head];
    float skip = args.skip[head];
    pdl_begin();
    load(0);

    for (u32 first = 0; first < sequence.rows; first += TILE) {
        Token& own = tile[brought];
        UNROLL
        for (int i = 0; i < QUADS; i++)
            assign(own.b_and_c[of_c][8 * i + part], share.b_or_c[i]);
        own.x[pair] = share.x.x;
        own.x[pair + 1] = share.x.y;
        if (pair == 0) {
            own.step = softplus(share.dt + bias);
            own.decay = expf(rate * own.step);
        }
        __syncthreads();
        if (first + TILE < sequence.rows)
            load(first + TILE);

        // Every operation is an explicit fmaf or a lone one, so a token's arithmetic is the same wherever it stands.
        auto advance = [&](u32 index) {
            const Token& token = tile[index];
            float decay = token.decay;
            float gain = token.step * token.x[dim];
            float sums[2] = {};
            UNROLL
            for (int i = 0; i < QUADS; i++) {
                float4 s = state[i];
                float4 b = token.b_and_c[0][8 * i + part];
                float4 c = token.b_and_c[1][8 * i + part];
                state[i] = s = make_float4(fmaf(gain, b.x, decay * s.x), fmaf(gain, b.y, decay * s.y),
                                           fmaf(gain, b.z, decay * s.z), fmaf(gain, b.w, decay * s.w));
                sums[0] = fmaf(s.x, c.x, fmaf(s.y, c.y, sums[0]));
                sums[1] = fmaf(s.z, c.z, fmaf(s.w, c.w, sums[1]));
            }
            float result = fmaf(skip, token.x[dim], warp_sum<8>(sums[0] + sums[1]));
            if (part == 0)
                results[index][dim] = result;
        };
        u32 count = min(sequence.rows - first, (u32)TILE);
        // Only a short sequence has snapshots within a tile.
        if (count == TILE) {
            _Pragma("unroll 4")
            for (u32 index = 0; index < TILE; index++)
                advance(index);
            if (u64 slot = snapshot_after(sequence, first + TILE))
                store(slot);
        } else {
            for (u32 index = 0; index < count; index++) {
                advance(index);
                if (u64 slot = snapshot_after(sequence, first + index + 1))
                    store(slot);
            }
        }
        __syncthreads();
        if (brought < count) {
            float* out = args.results + (u64)(sequence.first_row + first + brought) * inner_width(args) + first_column;
            *(float2*)(out + pair) = make_float2(results[brought][pair], results[brought][pair + 1]);
        }
    }
    store(sequence.state_to);
}
