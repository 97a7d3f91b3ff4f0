//! The calling side.

use std::{io, net::IpAddr, time::Duration};

use hyper_util::rt::TokioIo;
use tokio::{io::AsyncBufReadExt, net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Error, Uri},
};

use super::{ClusterToken, HEADER, Security, TlsFiles, accept::Socket};
use crate::transport::endpoint;

/// An address that is silent for this long gives way to the name's next one.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

pub type SecureChannel = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(Option<ClusterToken>);

impl Interceptor for Bearer {
    fn call(&mut self, mut call: Request<()>) -> Result<Request<()>, Status> {
        if let Some(ClusterToken(header)) = &self.0 {
            call.metadata_mut().insert(HEADER, header.clone());
        }
        Ok(call)
    }
}

impl Security {
    /// Like [`crate::channel`], with these credentials.
    pub fn channel(&self, address: &str) -> Result<SecureChannel, Error> {
        let tls = self.tls.clone();
        let connector = tower::service_fn(move |uri| connect(uri, tls.clone()));
        let channel = endpoint(address)?.connect_with_connector_lazy(connector);
        Ok(InterceptedService::new(channel, Bearer(self.token.clone())))
    }
}

/// Whether a scheduler's address is sure to be on this machine. No name is looked up, as the answer could change.
pub fn is_loopback(address: &str) -> bool {
    endpoint(address).is_ok_and(|endpoint| {
        let host = host(endpoint.uri());
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    })
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

async fn connect(uri: Uri, tls: Option<TlsFiles>) -> io::Result<TokioIo<Box<dyn Socket>>> {
    let socket = reach(host(&uri), uri.port_u16().unwrap_or(80)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(TokioIo::new(Box::new(socket))) };
    let name = ServerName::try_from(host(&uri).to_owned()).map_err(io::Error::other)?;
    let mut socket = TlsConnector::from(tls.configs().await.client).connect(name, socket).await?;
    // The server judges our certificate after our side of the handshake is done. Its first bytes tell the result.
    socket.fill_buf().await?;
    Ok(TokioIo::new(Box::new(socket)))
}

/// Tries a name's addresses in random order, so that a standby which comes first does not hide the leader.
async fn reach(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut addresses: Vec<_> = tokio::net::lookup_host((host, port)).await?.collect();
    fastrand::shuffle(&mut addresses);
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        outcome = timeout(ADDRESS_TIMEOUT, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into()));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_plain_loopback_addresses_count() {
        for near in ["127.0.0.1:1", "http://127.8.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "LocalHost:1"] {
            assert!(is_loopback(near), "{near}");
        }
        for far in
            ["0.0.0.0:1", "192.0.2.1:1", "localhost.invalid:1", "127.0.0.1.invalid:1", "127.0.0.1@a.invalid:1", ""]
        {
            assert!(!is_loopback(far), "{far}");
        }
    }
}
