// Recurrent state snapshots: the state slots that a sequence writes in a step.

// The slot that keeps the state after this many of its rows, or 0.
DEVICE u64 snapshot_after(const Sequence& sequence, u32 rows) {
    if (!sequence.snapshots || rows % sequence.snapshot_stride || rows > sequence.rows)
        return 0;
    return sequence.snapshots[rows / sequence.snapshot_stride - 1];
}

// Calls `write(rows, slot)` for each snapshot, and last for the new state.
template <class Write>
DEVICE void each_state_written(const Sequence& sequence, Write write) {
    for (u32 i = 0; sequence.snapshots && (i + 1) * sequence.snapshot_stride <= sequence.rows; i++) {
        if (u64 slot = sequence.snapshots[i])
            write((i + 1) * sequence.snapshot_stride, slot);
    }
    write(sequence.rows, sequence.state_to);
}
