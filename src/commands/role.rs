//! What differs for a role that `spillway serve` started: its socket, its first log line and its drain timeout.

use std::{net::TcpListener, time::Duration};

use anyhow::{Context, Result};

use crate::{
    args,
    common::net::bind,
    os,
    supervisor::{Timeouts, liveness},
};

pub fn listen(host: &str, port: u16, child: &args::ChildFlags) -> Result<TcpListener> {
    if child.supervised {
        tokio::spawn(liveness::send_heartbeats());
        return os::inherited_listener().context("--supervised is for the processes that `spillway serve` starts");
    }
    bind(host, port)
}

pub fn announce(role: &str, listener: &TcpListener, child: &args::ChildFlags) -> Result<()> {
    if !child.supervised {
        tracing::info!("the {role} listens on {}", listener.local_addr()?);
    }
    Ok(())
}

/// Under `serve` the default is short, as someone may be waiting at a terminal.
pub fn drain_timeout(flags: &args::DrainFlags, child: &args::ChildFlags, alone: Duration) -> Duration {
    flags.timeout_or(if child.supervised { Timeouts::default().drain } else { alone })
}
