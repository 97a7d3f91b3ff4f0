//! Accepts connections, and bounds how long a client can hold one without using it.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep, timeout};

use super::guard::OnLoopback;
use crate::cluster::{Cluster, Phase};

/// Further ones wait in the listener's queue.
const MAX_CONNECTIONS: u32 = 16_384;
/// The longest request head, and about as much of a reply as is buffered for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;
/// For how long input is thrown away after the last reply. Many clients read no refusal until they have sent their
/// whole body, and closing on unread input would reset the connection.
const LINGER: Duration = Duration::from_secs(5);
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Connections {
    cluster: Arc<Cluster>,
    routes: TowerToHyperService<Router>,
    permits: Arc<Semaphore>,
}

impl Connections {
    pub fn new(cluster: Arc<Cluster>, routes: Router) -> Self {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
        Self { cluster, routes: TowerToHyperService::new(routes), permits }
    }

    pub async fn accept(&self, listener: &TcpListener) -> ! {
        loop {
            let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
            match listener.accept().await {
                Ok((socket, _)) => drop(tokio::spawn(self.clone().serve(socket, permit))),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}; `ulimit -n` may be too low");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Takes the connections in the listener's queue, which closing it would reset.
    pub fn close(&self, listener: TcpListener) {
        let Ok(listener) = listener.into_std() else { return };
        while let Ok(permit) = self.permits.clone().try_acquire_owned()
            && let Ok((socket, _)) = listener.accept()
            && let Ok(socket) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket))
        {
            tokio::spawn(self.clone().serve(socket, permit));
        }
    }

    pub async fn all_ended(&self) {
        drop(self.permits.acquire_many(MAX_CONNECTIONS).await);
    }

    async fn serve(self, mut socket: TcpStream, permit: OwnedSemaphorePermit) {
        // Tokens are small and milliseconds apart, which Nagle's algorithm would turn into bursts.
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
        let local = socket.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
        let routes = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            if local {
                request.extensions_mut().insert(OnLoopback);
            }
            self.routes.call(request)
        });
        let client_timeout = self.cluster.config.client_timeout;
        let outcome = {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(BUFFER_BYTES);
            let watched = WriteTimeout { socket: &mut socket, client_timeout, stall: None };
            let mut connection = pin!(http.serve_connection(TokioIo::new(watched), routes));
            tokio::select! {
                biased;
                outcome = connection.as_mut() => outcome,
                () = self.cluster.await_phase(Phase::NotReading) => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            }
        };
        drop(permit);
        if outcome.err().is_none_or(|error| error.is_parse()) {
            drop(timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await);
        }
    }
}

/// A socket whose writes fail once the client has taken nothing for too long.
struct WriteTimeout<'a> {
    socket: &'a mut TcpStream,
    client_timeout: Duration,
    stall: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, into)
    }
}

impl AsyncWrite for WriteTimeout<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(context, slices);
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        let client_timeout = self.client_timeout;
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(client_timeout))).poll_unpin(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
