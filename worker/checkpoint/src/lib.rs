//! Checkpoint files read as one canonical set of tensors.
