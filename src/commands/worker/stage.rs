//! A worker's place in its group, and the address at which the other stages reach it.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use spillway_proto::Security;
use spillway_worker::StageConfig;
use tokio::net::{UdpSocket, lookup_host};

use crate::{args, common::credentials};

/// `None` if the worker runs the whole model.
pub async fn config(args: &args::Worker, security: &Security, own: SocketAddr) -> Result<Option<StageConfig>> {
    let places = args.split.places(1, &args.stage, args.worker_id.as_deref(), "").map_err(anyhow::Error::msg)?;
    let Some((group, index)) = places.into_iter().flatten().next() else { return Ok(None) };
    credentials::check_stage(security, own)?;
    let address = match &args.stage.advertise_host {
        Some(host) => format!("{host}:{}", own.port()),
        None if !own.ip().is_unspecified() => own.to_string(),
        None => match outward(&args.scheduler, own.ip()).await {
            Some(ip) => SocketAddr::new(ip, own.port()).to_string(),
            None => format!("{}:{}", gethostname::gethostname().to_string_lossy(), own.port()),
        },
    };
    if args.stage.advertise_host.is_none() {
        match own.ip().is_loopback() && !spillway_proto::is_loopback(&args.scheduler) {
            true => tracing::warn!("only stages on this machine can reach {address}; for others, give --host"),
            false => tracing::info!("other stages are told to dial {address}; --advertise-host changes that"),
        }
    }
    let layer_split = args.split.layer_split.iter().map(|&layers| layers as usize).collect();
    let stream_only = args.split.stage_transport == args::Transport::Grpc;
    Ok(Some(StageConfig { group, index, count: args.split.stages(), address, layer_split, stream_only }))
}

/// This machine's address on the way to a scheduler that is elsewhere. Finding it sends nothing.
async fn outward(scheduler: &str, any: IpAddr) -> Option<IpAddr> {
    let mut addresses = lookup_host(scheduler.trim_start_matches("http://")).await.ok()?;
    let socket = UdpSocket::bind((any, 0)).await.ok()?;
    socket.connect(addresses.find(|address| any.is_ipv6() || address.is_ipv4())?).await.ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical()).filter(|ip| !ip.is_loopback())
}
