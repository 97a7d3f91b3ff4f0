//! Spillway's worker: the step loop, the KV cache and the memory plan for one device.
//!
//! One thread owns the device and runs the steps. The async side only carries messages to and from it.
//!
//! - `startup` reads the checkpoint, plans `memory`, selects kernels and loads; `serve` then drives the `engine`.
//! - `engine` is the step loop: continuous batching, chunked prefill and preemption.
//! - `kv_cache` has the block tables and the prefix cache, `logits` the logits processors, and `spec_decode`
//!   speculative decoding.
//! - `pipeline` is pipeline parallelism, and `scheduler_link` the stream to the scheduler.

mod config;
mod engine;
pub mod examine;
mod health;
pub mod inspect;
mod kv_cache;
mod logits;
mod memory;
mod pipeline;
mod profile;
mod scheduler_link;
mod serve;
mod spec_decode;
mod startup;
mod status;
mod weights;
mod worker_metrics;

use std::net::TcpListener;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

pub use config::{Config, MemoryConfig, PrefixCacheDir, Speculation, StageConfig};
pub use kv_cache::SAVE_TIMEOUT;
pub use memory::{Overrides, host::HostMemory, size};
use pipeline::Neighbours;
pub use profile::{KernelCost, MeanStep, Profiler};
pub use spillway_ir::Strategy;
pub use spillway_kernels::DeviceSpec;
pub use startup::model::ModelSource;
use status::Status;
pub use weights::changed_weights_file;

/// Time to tell the scheduler of a drain, so that it does not hold the loss against the requests.
const MIN_DRAIN: Duration = Duration::from_millis(100);
/// How long the device gets to finish its step and be released.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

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
    let release_timeout = RELEASE_TIMEOUT + config.prefix_cache_dir.as_ref().map_or(Duration::ZERO, |_| SAVE_TIMEOUT);
    let (view_sender, view) = watch::channel(scheduler_link::SchedulerView::default());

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
            let served = serve::catch_panic(|| match config.stage.as_ref().zip(neighbours) {
                Some((stage, neighbours)) => pipeline::serve(&config, stage, &status, neighbours, session_queue),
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
        tokio::time::sleep(drain_timeout.max(MIN_DRAIN)).await;
    };
    tokio::select! {
        () = scheduler_link::run(channel, status.clone(), sessions, view_sender, peers) => {}
        () = stop => {}
        result = health::answer(listener, &security, &monitor, &status, view, stage_link) => result?,
    }
    // A load cannot be interrupted, so it is not waited for.
    if status.watch().borrow().health().serves() {
        let _ = timeout(release_timeout, released).await;
    }
    Ok(())
}

/// Settings for a property test that tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
