//! Model architectures, written once for every back end.
