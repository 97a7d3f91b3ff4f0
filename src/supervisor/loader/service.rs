//! The loader's gRPC: its service for the gateway, and what it tells the scheduler.

use std::{convert::Infallible, net::TcpListener, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use spillway_proto::{
    LoadReply, LoaderRequest, Offer, OfferRequest, Security, loader_server, loader_server::LoaderServer,
    supervision_client::SupervisionClient,
};
use tokio::time::sleep;
use tokio_stream::{Stream, StreamExt, wrappers::WatchStream};
use tonic::{Request, Response, Status};

use super::Loader;

const RETRY: Duration = Duration::from_millis(50);

struct Service(Arc<Loader>);

impl Loader {
    pub async fn serve(self: &Arc<Self>, listener: TcpListener, security: &Security) -> Result<Infallible> {
        let service = security.guard(LoaderServer::new(Service(self.clone())));
        let server = spillway_proto::server().add_service(service).serve_with_incoming(security.incoming(listener)?);
        tokio::select! {
            ended = server => Err(ended.map_or_else(Into::into, |()| anyhow!("the supervisor has stopped listening"))),
            never = self.inform_schedulers() => Ok(never),
        }
    }

    /// Tells each run of the scheduler which workers to expect.
    async fn inform_schedulers(&self) -> Infallible {
        let mut client = SupervisionClient::new(self.cluster.channel.clone());
        loop {
            let _ = client.expect_workers(WatchStream::new(self.expected.subscribe()).filter_map(|it| it)).await;
            sleep(RETRY).await;
        }
    }
}

/// Runs to its end even if the caller dies.
async fn finish<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<Response<T>, Status> {
    tokio::spawn(work).await.map(Response::new).map_err(|error| Status::internal(error.to_string()))
}

#[tonic::async_trait]
impl loader_server::Loader for Service {
    type WatchOfferStream = Pin<Box<dyn Stream<Item = Result<Offer, Status>> + Send>>;

    async fn watch_offer(&self, _: Request<OfferRequest>) -> Result<Response<Self::WatchOfferStream>, Status> {
        Ok(Response::new(Box::pin(WatchStream::new(self.0.offer.subscribe()).map(Ok))))
    }

    async fn rescan(&self, _: Request<OfferRequest>) -> Result<Response<Offer>, Status> {
        let loader = self.0.clone();
        finish(async move {
            loader.rescan().await;
            loader.offer.borrow().clone()
        })
        .await
    }

    async fn load(&self, call: Request<LoaderRequest>) -> Result<Response<LoadReply>, Status> {
        finish(self.0.clone().load(call.into_inner().model)).await
    }

    async fn unload(&self, call: Request<LoaderRequest>) -> Result<Response<Offer>, Status> {
        finish(self.0.clone().unload(call.into_inner().model)).await
    }
}
