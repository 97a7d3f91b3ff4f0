//! Starts a role's metrics, and its `--metrics-port`.

use std::net::TcpListener;

use anyhow::{Context, Result};
use spillway_proto::Security;
use spillway_telemetry::{Monitor, Role, Sibling};

use super::net;
use crate::args;

pub fn bind(host: &str, flags: &args::MonitorFlags) -> Result<Option<TcpListener>> {
    flags.metrics_port.map(|port| net::bind_for("--metrics-port", host, port)).transpose()
}

pub fn start(role: Role, host: &str, flags: &args::MonitorFlags, siblings: Vec<Sibling>) -> Result<Monitor> {
    spillway_telemetry::record_metrics(role)?;
    let monitor = Monitor::with_siblings(siblings);
    serve(&monitor, host, flags)?;
    Ok(monitor)
}

pub fn serve(monitor: &Monitor, host: &str, flags: &args::MonitorFlags) -> Result<()> {
    if let Some(listener) = bind(host, flags)? {
        tracing::info!("metrics and probes are at http://{}", listener.local_addr()?);
        monitor.serve(listener)?;
    }
    Ok(())
}

/// The roles that `serve` runs beside a gateway.
pub fn siblings(args: &args::Gateway, security: &Security) -> Result<Vec<Sibling>> {
    let sibling = |entry: &String| {
        let (name, address) = entry.split_once('=').context("--siblings takes NAME=ADDRESS")?;
        Ok(Sibling { name: name.into(), is_worker: name != "scheduler", channel: security.channel(address)? })
    };
    args.siblings.iter().filter(|_| args.child.supervised).map(sibling).collect()
}
