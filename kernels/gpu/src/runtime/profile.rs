//! Where a step's time goes, by kernel.
//!
//! Every kernel notes when its last block ended, and is charged the time since the kernels before it had all ended. So
//! the charges add up to the step, inside a graph and with kernels overlapping, and include any wait before a kernel.

use spillway_ir::{KernelTime, Result};

use crate::compile::shared::{Ptr, get_all};
use crate::driver::Driver;

/// Launches past this many in one step are not noted.
pub const MAX_LAUNCHES: usize = 8192;

#[derive(Default)]
pub struct Profile {
    pub on: bool,
    /// Zeroed room for [`MAX_LAUNCHES`].
    pub stamps: Ptr<u64>,
    /// The name of each of the program's kernels.
    pub names: Vec<String>,
    /// The launches of the step being queued.
    pub launches: Vec<String>,
    pub last_step: Vec<KernelTime>,
}

impl Profile {
    /// Notes a launch, and returns where it is to leave its time, if anywhere.
    pub fn note(&mut self, kernel: usize, blocks: usize) -> Ptr<u64> {
        if !self.on || self.launches.len() == MAX_LAUNCHES {
            return Ptr::default();
        }
        // The blocks tell a kernel's uses apart, except those of the one whose blocks follow the routing.
        let name = &self.names[kernel];
        self.launches.push(if name == "moe/cpu_dispatch.cu" { name.clone() } else { format!("{name} ×{blocks}") });
        self.stamps.at(self.launches.len() - 1)
    }

    /// Takes in the step that just ended, with no other in flight.
    pub fn finish(&mut self, driver: &dyn Driver) -> Result<()> {
        let mut bytes = vec![0; 8 * self.launches.len()];
        // SAFETY: the stamps were allocated for this many launches, which have all ended.
        unsafe { driver.download(&mut bytes, self.stamps.0)? };
        let ends = get_all::<u64>(&bytes);
        let mut latest = ends.first().copied().unwrap_or(0);
        let times = self.launches.drain(..).zip(ends).map(|(name, end)| {
            let before = latest;
            latest = latest.max(end);
            KernelTime { name, nanoseconds: latest - before }
        });
        self.last_step = times.collect();
        Ok(())
    }
}
