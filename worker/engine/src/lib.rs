//! Spillway's step loop, memory plan and caches for one device.
//!
//! One thread owns the device and runs the steps. The async side only carries messages to and from it.

mod config;
mod engine;
pub mod examine;
mod health;
pub mod inspect;
mod link;
mod meter;
mod plan;
mod profile;
mod reads;
mod retry;
mod serve;
mod sharing;
mod source;
mod stages;
mod startup;
mod status;
mod trial;
mod weights;

use std::net::TcpListener;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

pub use config::{Config, MemoryConfig, Speculation, StageConfig};
pub use plan::{Overrides, host::HostMemory, size};
pub use profile::{KernelCost, MeanStep, Profiler};
pub use source::Source;
pub use spillway_ir::Strategy;
pub use spillway_kernels::DeviceSpec;
use stages::Neighbours;
use status::Status;
pub use weights::changed_weights_file;

/// Time to tell the scheduler of a drain, so that it does not hold the loss against the requests.
const SHORTEST_DRAIN: Duration = Duration::from_millis(100);
/// How long the device gets to finish its step and be released.
const RELEASE_LIMIT: Duration = Duration::from_secs(3);

/// Serves the scheduler until `shutdown` completes, and answers `grpc.health.v1` on `listener`.
///
/// A missing device, kernel or memory is reported as the worker's status, and tried again. Only a fault in the
/// configuration is an error.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()> + Send) -> io::Result<()> {
    let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidInput, message);
    config.memory.check().map_err(invalid)?;
    let channel = config
        .security
        .channel(&config.scheduler)
        .map_err(|error| invalid(format!("{:?} is not a scheduler's address: {error}", config.scheduler)))?;
    let (security, monitor, drain_timeout) = (config.security.clone(), config.monitor.clone(), config.drain_timeout);
    let (news, heard) = watch::channel(link::Heard::default());

    let status = Status::new(config.id.clone(), config.device.to_string());
    status.edit(|status| status.stage = config.stage.as_ref().map(StageConfig::announcement));
    let (sessions, session_queue) = mpsc::channel(1);
    let (peers, addresses) = watch::channel(Default::default());
    let linked = config.stage.as_ref().map(|stage| Neighbours::new(stage, &security, &status, addresses));
    let (neighbours, stage_link) = linked.unzip();
    let (releasing, released) = oneshot::channel::<()>();
    thread::Builder::new().name("device".into()).spawn({
        let (status, runtime) = (status.clone(), tokio::runtime::Handle::current());
        move || {
            let served = serve::guarded(|| match config.stage.as_ref().zip(neighbours) {
                Some((stage, neighbours)) => stages::serve(&config, stage, &status, neighbours, session_queue),
                None => serve::run(&config, &status, &runtime, session_queue),
            });
            if let Err(error) = served {
                status.unavailable(error);
            }
            drop(releasing);
        }
    })?;

    let stop = async {
        shutdown.await;
        status.edit(|status| status.draining = true);
        tokio::time::sleep(drain_timeout.max(SHORTEST_DRAIN)).await;
    };
    tokio::select! {
        () = link::run(channel, status.clone(), sessions, news, peers) => {}
        () = stop => {}
        result = health::answer(listener, &security, &monitor, &status, heard, stage_link) => result?,
    }
    // A load cannot be interrupted, so it is not waited for.
    if status.watch().borrow().health().serves() {
        let _ = timeout(RELEASE_LIMIT, released).await;
    }
    Ok(())
}

/// Settings for a property test that tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
