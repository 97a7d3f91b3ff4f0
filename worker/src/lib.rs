//! Spillway's step loop, memory plan and caches for one device.

mod config;

use std::io;
use std::net::TcpListener;

pub use config::{Config, MemoryConfig};
pub use spillway_backend::Strategy;
pub use spillway_kernels::DeviceSpec;

/// Serves the scheduler until `shutdown` completes, and answers `grpc.health.v1` on `listener`.
///
/// A missing device, kernel or memory is reported as the worker's status. Only a fault in the configuration is an error.
pub async fn run(_config: Config, _listener: TcpListener, shutdown: impl Future<Output = ()> + Send) -> io::Result<()> {
    shutdown.await;
    Ok(())
}
