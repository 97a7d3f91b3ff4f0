//! The gRPC service. Requests take turns, a batch at a time, so that a query does not wait out a whole corpus.

use std::{net::TcpListener, path::PathBuf, sync::Arc};

use spillway_cpu::EncoderRunner;
use spillway_proto::{
    EncodeReply, EncodeRequest, MAX_MESSAGE_BYTES, Security,
    encoder_server::{Encoder, EncoderServer},
};
use tokio::{
    sync::{Mutex, OnceCell, Semaphore},
    task::spawn_blocking,
};
use tonic::{Request, Response, Status};

use crate::model::Model;

/// A batch takes sequences until it has this many tokens.
const BATCH_TOKENS: usize = 512;
/// Requests that are tokenized at once.
const TOKENIZERS: usize = 4;

type Loaded = (Arc<Model>, Arc<Mutex<EncoderRunner>>);

struct Service {
    folder: PathBuf,
    threads: usize,
    loaded: OnceCell<Loaded>,
    tokenizers: Arc<Semaphore>,
}

/// Serves until it is dropped. A model that cannot be loaded is tried again for each request.
pub async fn run(
    folder: PathBuf,
    threads: Option<usize>,
    listener: TcpListener,
    security: &Security,
) -> anyhow::Result<()> {
    let threads = threads.unwrap_or_else(spillway_cpu::usable_cores);
    let tokenizers = Arc::new(Semaphore::new(TOKENIZERS));
    let service = Arc::new(Service { folder, threads, loaded: OnceCell::new(), tokenizers });
    let encoder = EncoderServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let server = spillway_proto::server()
        .add_service(security.guard(encoder))
        .add_service(security.guard(spillway_telemetry::metrics_service()))
        .serve_with_incoming(security.incoming(listener)?);
    Ok(tokio::join!(server, service.loaded()).0?)
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T, Status> + Send + 'static) -> Result<T, Status> {
    spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))?
}

fn model_fault(error: anyhow::Error) -> Status {
    tracing::error!("{error:#}");
    Status::failed_precondition(format!("{error:#}"))
}

impl Service {
    async fn loaded(&self) -> Result<&Loaded, Status> {
        let load = || {
            let (folder, threads) = (self.folder.clone(), self.threads);
            off_thread(move || {
                let (model, runner) = Model::load(&folder, threads).map_err(model_fault)?;
                Ok((Arc::new(model), Arc::new(Mutex::new(runner))))
            })
        };
        self.loaded.get_or_try_init(load).await
    }
}

#[tonic::async_trait]
impl Encoder for Service {
    async fn encode(&self, call: Request<EncodeRequest>) -> Result<Response<EncodeReply>, Status> {
        let ((model, runner), request) = (self.loaded().await?, call.into_inner());
        let (dimensions, shared, permit) =
            (request.dimensions, model.clone(), self.tokenizers.clone().acquire_owned().await);
        let sequences = off_thread(move || {
            let _permit = permit;
            shared.prepare(&request)
        });
        let (mut sequences, mut reply) = (sequences.await?.into_iter().peekable(), EncodeReply::default());
        while sequences.peek().is_some() {
            let (mut batch, mut tokens) = (Vec::new(), 0);
            while let Some(sequence) = sequences.next_if(|_| tokens < BATCH_TOKENS) {
                tokens += sequence.ids.len();
                batch.push(sequence);
            }
            // The lock is fair. A caller who hangs up is dropped at the next batch.
            let (model, mut runner) = (model.clone(), runner.clone().lock_owned().await);
            reply
                .values
                .extend(off_thread(move || model.run(&mut runner, &batch, dimensions).map_err(model_fault)).await?);
            reply.tokens += tokens as u64;
        }
        Ok(Response::new(reply))
    }
}
