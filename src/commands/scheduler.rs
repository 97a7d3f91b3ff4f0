//! `spillway scheduler`: the role that queues and routes requests, alone or as one candidate for a Lease.

use std::time::Duration;

use anyhow::Result;
use spillway_telemetry::Role;

use super::role::{announce, drain_timeout, listen};
use crate::{
    args,
    common::{credentials, monitoring},
    os,
};

pub async fn run(args: args::Scheduler) -> Result<()> {
    let stop = os::stop_signal()?;
    let listener = listen(&args.host, args.port, &args.child)?;
    let security = credentials::for_server(&args.security, listener.local_addr()?)?;
    let monitor = monitoring::start(Role::Scheduler, &args.host, &args.monitor, Vec::new())?;
    announce("scheduler", &listener, &args.child)?;
    let defaults = spillway_scheduler::Config::default();
    let drain = drain_timeout(&args.drain, &args.child, defaults.drain_timeout);
    let config = spillway_scheduler::Config {
        security,
        max_queued_requests: args.queue.max_queued_requests as usize,
        max_prefill_tokens: args.max_prefill_length,
        expected_workers: args.expected_workers,
        worker_wait: Duration::from_secs(args.queue.worker_wait.into()),
        // A standby is ready to take the requests, and cannot begin until this scheduler has ended.
        drain_timeout: if args.election.lease.is_some() { Duration::ZERO } else { drain },
        ..defaults
    };
    match args.election.lease {
        None => Ok(spillway_scheduler::run_as_leader(config, listener, &monitor, stop).await?),
        #[cfg(feature = "kubernetes")]
        Some(name) => {
            use spillway_scheduler::election::{self, LeaseConfig};
            let args::LeaseFlags { lease_namespace, lease_identity, lease_duration, .. } = args.election;
            let identity = lease_identity.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into());
            let lease = LeaseConfig { name, namespace: lease_namespace, identity, seconds: lease_duration };
            election::run(lease, config, listener, monitor, stop).await
        }
        #[cfg(not(feature = "kubernetes"))]
        Some(_) => anyhow::bail!("this build cannot hold a --lease; build it with `--features kubernetes`"),
    }
}
