// A row's HEADS indexer queries in the registers of eight lanes.
#include "attention/indexer.cuh"
#include "platform/vector.cuh"

constexpr int PARTS = (DIM + 8 * VECTOR - 1) / (8 * VECTOR);

// A lane's i-th part of a head.
DEVICE Values part_of(const float* head, int i) {
    u32 dim = (8 * i + LANE % 8) * VECTOR;
    return DIM % (8 * VECTOR) == 0 || dim < DIM ? load_f32(head + dim) : Values{};
}

DEVICE void load_queries(Values (&queries)[HEADS][PARTS], const IndexArgs& args, u32 index) {
    UNROLL
    for (int h = 0; h < HEADS; h++) {
        UNROLL
        for (int i = 0; i < PARTS; i++)
            queries[h][i] = part_of(args.queries + ((u64)(args.attention.first_row + index) * HEADS + h) * DIM, i);
    }
}

// Adds a lane's share of each query's product with a key.
DEVICE void add_products(float (&sums)[HEADS], const Values (&queries)[HEADS][PARTS], const float* key) {
    UNROLL
    for (int i = 0; i < PARTS; i++) {
        Values part = part_of(key, i);
        UNROLL
        for (int h = 0; h < HEADS; h++) {
            UNROLL
            for (int j = 0; j < VECTOR; j++)
                sums[h] = fmaf(queries[h][i].at[j], part.at[j], sums[h]);
        }
    }
}
