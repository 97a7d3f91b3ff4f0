//! Spillway's HTTP APIs: text in, text out.

mod config;

pub use config::Config;

/// Serves HTTP on `listener` until `shutdown` resolves.
pub async fn run(
    _config: Config,
    _listener: std::net::TcpListener,
    _shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
