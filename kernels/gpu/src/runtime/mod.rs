//! A program on a GPU: its execution plan, its memory, and its steps, which decode replays as CUDA graphs.

pub mod arena;
pub mod backend;
pub mod block_copies;
pub mod builder;
pub mod device;
pub mod elastic_step;
pub mod execution_plan;
pub mod host_ops;
pub mod load;
pub mod parallel;
pub mod profile;
pub mod queue;
pub mod stage_io;
pub mod step;
pub mod tower;
