// Top-k by radix select, with a block of THREADS. Scores are 31 bits that order as numbers, as those of floats that are
// not negative do. The least that is kept is found eleven bits at a time.

constexpr u32 THREADS = 512;
constexpr u32 BINS = 2048;
constexpr u32 OWN_BINS = BINS / THREADS;

// The sum of the values of the threads before this one.
DEVICE u32 sum_before(u32 value) {
    u32 sum = value;
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
        u32 other = shuffle(sum, (LANE + 32 - step) % 32);
        if (LANE >= step)
            sum += other;
    }
    u32 of_warp = across_warps(shuffle(sum, 31), 0u);
    return warp_sum(LANE < WARP ? of_warp : 0u) + sum - value;
}

// Gives the bits of the score that is `wanted`-th from the top, and leaves in `wanted` its rank among its equals.
DEVICE u32 radix_select(const u32* scores, u32 count, u32& wanted) {
    __shared__ u32 bins[BINS], found[2];
    u32 threshold = 0;
    u32 known = 0;
    UNROLL
    for (int pass = 0; pass < 3; pass++) {
        u32 shift = pass == 0 ? 20 : pass == 1 ? 9 : 0;
        for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS)
            bins[bin] = 0;
        __syncthreads();
        _Pragma("unroll 4")
        for (u32 i = threadIdx.x; i < count; i += THREADS) {
            if ((scores[i] & known) == threshold)
                atomicAdd(bins + (scores[i] >> shift) % BINS, 1u);
        }
        __syncthreads();
        u32 top = BINS - 1 - threadIdx.x * OWN_BINS;
        u32 own = 0;
        UNROLL
        for (u32 i = 0; i < OWN_BINS; i++)
            own += bins[top - i];
        u32 above = sum_before(own);
        UNROLL
        for (u32 i = 0; i < OWN_BINS; i++) {
            if (above < wanted && above + bins[top - i] >= wanted) {
                found[0] = top - i;
                found[1] = wanted - above;
            }
            above += bins[top - i];
        }
        __syncthreads();
        threshold |= found[0] << shift;
        known |= (BINS - 1) << shift;
        wanted = found[1];
    }
    return threshold;
}

// Calls `list(place, index)` for the `budget` best of more scores than that, whose places rise with their indices. The
// earlier wins a tie.
template <class List>
DEVICE void list_best(const u32* scores, u32 count, u32 budget, List list) {
    u32 ties = budget;
    u32 threshold = radix_select(scores, count, ties);
    u32 share = divide_up(count, THREADS);
    u32 first = threadIdx.x * share;
    u32 end = min(first + share, count);
    u32 better = 0;
    u32 equal = 0;
    _Pragma("unroll 4")
    for (u32 index = first; index < end; index++) {
        better += scores[index] > threshold;
        equal += scores[index] == threshold;
    }
    better = sum_before(better);
    equal = sum_before(equal);
    for (u32 index = first; index < end; index++) {
        u32 score = scores[index];
        if (score > threshold || (score == threshold && equal < ties))
            list(better + min(equal, ties), index);
        better += score > threshold;
        equal += score == threshold;
    }
}
