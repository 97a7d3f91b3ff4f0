//! The listening side. One port takes both TLS and plain connections: Kubernetes' gRPC probes speak no TLS, and a
//! caller without a certificate can be told so. The guard keeps plain callers from all but health and reflection.

use std::{
    fmt::Display,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Mutex, PoisonError},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use super::{Security, TlsFiles};

/// The first byte of a TLS handshake.
const TLS_RECORD: u8 = 0x16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 512;
/// The pause after `accept` fails, as it does while the process has no file descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

#[derive(Clone)]
pub struct Peer {
    pub(super) address: SocketAddr,
    /// It showed a certificate that a trusted authority signed.
    pub(super) certified: bool,
}

pub struct Connection {
    socket: Box<dyn Socket>,
    peer: Peer,
}

impl Security {
    /// The connections to give a [`crate::server`]. Must be called inside a Tokio runtime.
    pub fn incoming(&self, listener: std::net::TcpListener) -> io::Result<ReceiverStream<io::Result<Connection>>> {
        listener.set_nonblocking(true)?;
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(accept(TcpListener::from_std(listener)?, self.tls.clone(), sender));
        Ok(ReceiverStream::new(receiver))
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsFiles>, server: mpsc::Sender<io::Result<Connection>>) {
    let mut handshakes = JoinSet::new();
    loop {
        tokio::select! {
            () = server.closed() => return,
            Some(done) = handshakes.join_next() => {
                if let Ok(Ok(Some(connection))) = done {
                    let _ = server.send(Ok(connection)).await;
                }
            }
            accepted = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => match accepted {
                Ok((socket, from)) => drop(handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, handshake(socket, from, tls.clone())))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

async fn handshake(mut socket: TcpStream, address: SocketAddr, tls: Option<TlsFiles>) -> Option<Connection> {
    socket.set_nodelay(true).ok()?;
    let mut first = [0];
    socket.peek(&mut first).await.ok()?;
    let (socket, certified): (Box<dyn Socket>, _) = match (first, tls) {
        ([TLS_RECORD], Some(tls)) => {
            let handshake = TlsAcceptor::from(tls.configs().await.server).accept(socket).await;
            (Box::new(handshake.inspect_err(|error| report(address, error)).ok()?), true)
        }
        ([TLS_RECORD], None) => {
            report(address, &"it speaks TLS, and this role has no --tls-cert");
            // Any answer that is not TLS tells the caller as much, which a bare close would not.
            socket.write_all(b"this port does not speak TLS\n").await.ok()?;
            return None;
        }
        _ => (Box::new(socket), false),
    };
    Some(Connection { socket, peer: Peer { address, certified } })
}

/// Logs a refusal, unless one was logged just now: refused callers dial again and again.
pub(super) fn report(caller: SocketAddr, why: &dyn Display) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if last.is_none_or(|last| last.elapsed() >= REPORT_INTERVAL) {
        *last = Some(Instant::now());
        tracing::warn!("turned away a caller at {}: {why}", caller.ip());
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
