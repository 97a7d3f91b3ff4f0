//! What it takes to compile NVIDIA kernels ahead of time (AOT), with no card.

use spillway_ir::{BackendConfig, Choices, Program};

pub use crate::compile::bundle::{Bundle, Compiled, EVERY_GENERATION};
pub use crate::compile::nvrtc::Nvrtc;
pub use crate::compile::source::Spec;
use crate::driver::Target;
pub use crate::driver::cuda::Architecture;
pub use crate::ops::candidates;
use crate::runtime::arena::Arena;
use crate::runtime::execution_plan::ExecutionPlan;

/// The kernels that loading this program would ask for.
pub fn kernels(target: &Target, program: &Program, config: &BackendConfig, choices: &Choices) -> Vec<Spec> {
    ExecutionPlan::new(target, program, config, choices, Arena::default()).specs
}
