//! How fast a card reads its own memory and the host's.

use std::sync::Arc;
use std::time::Instant;

use spillway_ir::{Bandwidths, Result};

use crate::driver::host_memory;
use crate::driver::{Driver, Resource};
use crate::runtime::queue::Queue;

/// Enough that the fixed cost of a copy does not show.
const BYTES: usize = 32 << 20;

pub fn measure(driver: &Arc<dyn Driver>) -> Result<Bandwidths> {
    let mut host = host_memory::map(BYTES)?;
    host.fill(1);
    let mut queue = Queue::new(driver.clone())?;
    // SAFETY: the queue takes the pin, and is dropped before the mapping.
    unsafe { driver.pin(host.as_mut_ptr(), BYTES)? };
    queue.hold(Resource::Pinned(host.as_ptr() as usize));
    let device = driver.allocate(BYTES)?;
    queue.hold(Resource::Memory(device));
    let mut pcie = 0.0;
    for _ in 0..4 {
        let began = Instant::now();
        // SAFETY: both ends have this size, and the copy is awaited at once.
        unsafe { driver.copy_in(queue.stream, device, &host)? };
        driver.synchronize()?;
        pcie = (BYTES as f64 / began.elapsed().as_secs_f64()).max(pcie);
    }
    // A measurement of device memory would need far more of it than its cache holds, which the plan has no room for.
    Ok(Bandwidths { memory: driver.target().memory_bandwidth, pcie: Some(pcie) })
}
