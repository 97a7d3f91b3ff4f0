//! Safetensors checkpoints. FTW and Q4NX are read into the same [`Tensor`](tensor::Tensor)s.

pub mod header;
pub mod names;
pub mod quantized;
pub mod shards;
pub mod tensor;
