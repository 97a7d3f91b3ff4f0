// A conv state. For an op that needs one value of each of the last `depth` tokens. A state slot keeps them, oldest
// first.
#include "state/snapshots.cuh"

// Has the thread of each row call `work(row, past)`, where `past(back)` is the value of the token that far before the
// row, or 0 before the start. `fresh(row)` is that of a row of this step, and `kept(slot, age)` points into a slot.
// The thread of a sequence's first row takes over all rows that read the slot, so that it alone may then write it.
template <class Fresh, class Kept, class Work>
DEVICE void with_history(const Sequence& sequence, u32 row, u32 depth, Fresh fresh, Kept kept, Work work) {
    u32 index = row - sequence.first_row + sequence.offset;
    if (index >= depth)
        return work(row, [&](u32 back) { return fresh(row - back); });
    if (index)
        return;
    auto at = [&](u32 time) {
        return time >= depth ? fresh(row + time - depth) : sequence.position ? *kept(sequence.state_from, time) : 0;
    };
    for (u32 i = 0; i < min(depth, sequence.rows); i++)
        work(row + i, [&](u32 back) { return at(depth + i - back); });
    each_state_written(sequence, [&](u32 rows, u64 slot) {
        for (u32 age = 0; age < depth; age++)
            *kept(slot, age) = at(rows + age);
    });
}
