//! Connection settings that every role shares.

use std::time::Duration;

use tonic::transport::{Channel, Endpoint, Error, Server};

/// The decoding limit for clients and services: a long prompt's scores can exceed tonic's default.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// How much later than the scheduler another role may hear of a stop that is meant for both.
pub const STOP_SPREAD: Duration = Duration::from_secs(1);

/// A peer that is frozen or cut off closes no socket, so only a ping finds it out. No role answers pings on a thread
/// that computes, so a long step does not delay the answer.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Streams share the connection's window. It is far larger than a stream's, so that unread ones do not stall the rest.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const STREAM_WINDOW: u32 = 256 << 10;

/// A channel to the scheduler at `host:port` or `http://host:port`. It connects on first use, and again after a loss.
/// It has no credentials, which [`crate::Security::channel`] adds. Must be called inside a Tokio runtime.
pub fn channel(address: &str) -> Result<Channel, Error> {
    Ok(endpoint(address)?.connect_lazy())
}

pub(crate) fn endpoint(address: &str) -> Result<Endpoint, Error> {
    let uri = if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
    Ok(Endpoint::from_shared(uri)?
        .tcp_nodelay(true)
        .connect_timeout(PING_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW))
}

/// The server side of [`channel`].
pub fn server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .max_concurrent_streams(None)
}

/// The deepest reason for a failed call, in words. A status itself prints as a Rust structure.
pub fn cause(status: &tonic::Status) -> String {
    let deepest = std::iter::successors(std::error::Error::source(status), |&cause| cause.source()).last();
    deepest.map_or(status.message().into(), ToString::to_string)
}
