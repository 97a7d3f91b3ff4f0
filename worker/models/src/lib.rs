//! Model architectures, written once for every back end.
//!
//! Each file of `arch` reads an architecture's config and wires the blocks of `layers` into the decoder of `builder`.

mod arch;
mod builder;
mod layers;
mod model;

pub use model::Model;
