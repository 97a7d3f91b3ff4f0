//! Model architectures, written once for every back end.
//!
//! Each file of `arch` is one [`Architecture`]. It wires the blocks of `layers` into the decoder of `builder`, and says
//! how each container stores the model. `gguf` has the metadata keys that architectures share.

mod arch;
mod architecture;
mod builder;
pub mod gguf;
mod layers;
mod model;
mod vision;

pub use architecture::{Architecture, REGISTRY, open};
pub use model::Model;
pub use vision::Vision;
