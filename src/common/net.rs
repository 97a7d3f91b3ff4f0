//! Listening sockets.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::Result;

pub fn bind(host: &str, port: u16) -> Result<TcpListener> {
    bind_for("--port", host, port)
}

pub fn bind_for(port_flag: &str, host: &str, port: u16) -> Result<TcpListener> {
    TcpListener::bind((host, port)).map_err(|error| {
        let flag = match error.kind() {
            std::io::ErrorKind::AddrInUse | std::io::ErrorKind::PermissionDenied => port_flag,
            _ => "--host",
        };
        anyhow::anyhow!("cannot listen on {host}:{port}: {error}; choose another {flag}")
    })
}

/// Where this machine reaches a socket of its own.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
