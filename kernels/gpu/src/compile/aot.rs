//! What it takes to compile NVIDIA kernels ahead of time, with no card.

use spillway_backend::{Choices, Layout, Program};

use crate::arena::Arena;
use crate::blueprint::Blueprint;
pub use crate::cuda::{Architecture, Bundle, Compiled, EVERY_GENERATION, Nvrtc};
use crate::driver::Target;
pub use crate::ops::candidates;
pub use crate::source::Spec;

/// The kernels that loading this program would ask for.
pub fn kernels(target: &Target, program: &Program, layout: &Layout, choices: &Choices) -> Vec<Spec> {
    Blueprint::new(target, program, layout, choices, Arena::default()).specs
}
