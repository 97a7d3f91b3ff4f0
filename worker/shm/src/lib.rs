//! One copy of a model's weights in host memory, for all the workers of a machine.
//!
//! The weights are cut into parts, such as a layer's experts, so that workers with different layers or plans share
//! what they have in common. Each part is a file in memory with no name, which lasts for as long as a worker has it.
//! No worker owns a part or waits for another to fill it, so any of them may die or freeze at any time.

#[cfg(target_os = "linux")]
mod linux;
mod parts;

#[cfg(target_os = "linux")]
use linux as system;
pub use parts::Kind;
use parts::Parts;
use spillway_ir::{Matrix, Program, Progress, Result};

/// Says of a matrix whether the worker keeps it in host memory. A layer's first expert stands for the others.
pub type Held<'a> = &'a dyn Fn(&Matrix, Kind) -> bool;

/// Where a program's weights come from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// Workers with the same digest have the same bytes in matrices of the same name.
    pub digest: [u8; 32],
    /// Fails once the files no longer hold those bytes. What was read is shared only after this has passed.
    pub verify: &'a (dyn Fn() -> Result<()> + Sync),
}

pub struct Shared {
    /// The same program, with the weights that are held in shared memory.
    pub program: Program,
    /// Why there may now be a second copy of some.
    pub warning: Option<String>,
}

/// Takes the parts that other workers have, makes the rest, and fills whatever is not yet filled.
pub fn share(program: &Program, origin: Origin<'_>, held: Held<'_>, progress: Progress<'_>) -> Result<Shared> {
    let parts = Parts::new(program, held);
    let (memory, warning) = system::join(&parts.list, origin, progress)?;
    Ok(Shared { program: parts.moved_to(program, &memory), warning })
}

/// The bytes of these weights that other workers already have in memory, so that they would cost this one nothing.
pub fn present(program: &Program, digest: [u8; 32], held: Held<'_>) -> u64 {
    system::present(&Parts::new(program, held).list, digest).unwrap_or(0)
}

#[cfg(not(target_os = "linux"))]
mod system {
    use spillway_ir::{Blob, Error, Progress, Result};

    use crate::Origin;
    use crate::parts::Part;

    pub fn join(_: &[Part<'_>], _: Origin<'_>, _: Progress<'_>) -> Result<(Vec<Blob>, Option<String>)> {
        Err(Error::Failed("workers share memory only on Linux".into()))
    }

    pub fn present(_: &[Part<'_>], _: [u8; 32]) -> Result<u64> {
        Ok(0)
    }
}
