//! Calls the process that runs an embedding model or a reranker.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use spillway_proto::encoder_client::EncoderClient;
use spillway_proto::{EncodeReply, EncodeRequest, MAX_MESSAGE_BYTES, SecureChannel, Task};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tonic::Code;

use super::{Admission, Cluster, RequestTracker};
use crate::error::{ApiError, Result};

/// Requests that run or wait, over all encoders.
const MAX_REQUESTS: usize = 1024;
/// A request fails once its process was lost this often, since it may be what kills it.
const MAX_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct Encoders {
    /// By model, the address of its latest process and a channel to it.
    channels: Mutex<HashMap<String, (String, SecureChannel)>>,
    places: Semaphore,
}

impl Default for Encoders {
    fn default() -> Self {
        Self { channels: Mutex::default(), places: Semaphore::new(MAX_REQUESTS) }
    }
}

/// The error for a model that is asked to do what it is not for.
pub fn wrong_task(name: &str, task: Task) -> ApiError {
    let (kind, route) = match task {
        Task::Generate => ("generates text", "/v1/chat/completions"),
        Task::Embed => ("is an embedding model", "/v1/embeddings"),
        Task::Rerank => ("is a reranker", "/v1/rerank"),
    };
    ApiError::parameter("model", format!("is `{name}`, which {kind}; use it with {route}"))
}

impl Cluster {
    /// Runs the model of this name, or else the first for the task, and returns its own name too.
    pub async fn encode(
        &self,
        tracker: &RequestTracker,
        (name, task): (Option<&str>, Task),
        request: EncodeRequest,
    ) -> Result<(String, EncodeReply)> {
        let _place = self.encoders.places.try_acquire().map_err(|_| ApiError::QueueFull)?;
        self.await_offer().await;
        let name = name.filter(|name| !name.starts_with("text-embedding-") || self.offers(Some(name)));
        self.look_for(name).await;
        let name = self.encoder_name(name, task)?;
        tracker.chose_model(&name);
        tracker.hold(match self.admit(Some(&name))? {
            Admission::Now(lease) => lease,
            Admission::Later(waiting) => Some(self.await_lease(waiting).await?),
        });
        let mut client = EncoderClient::new(self.encoder_channel(&name)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut tries = 1;
        loop {
            let status = match client.encode(request.clone()).await {
                Ok(reply) => {
                    self.metrics.prompt_tokens.increment(reply.get_ref().tokens);
                    tracker.end_encoding(reply.get_ref().tokens as usize);
                    return Ok((name, reply.into_inner()));
                }
                Err(status) => status,
            };
            let failed =
                |why: &str| ApiError::unavailable(format!("`{name}` cannot be run: {why}"), "read the server's log");
            match status.code() {
                Code::InvalidArgument => return Err(ApiError::BadRequest(status.message().into())),
                Code::OutOfRange => return Err(ApiError::ContextLengthExceeded(status.message().into())),
                Code::FailedPrecondition => return Err(failed(status.message())),
                _ if tries == MAX_TRIES => return Err(failed(&spillway_proto::cause(&status))),
                _ => sleep(RETRY_PAUSE * tries).await,
            }
            tries += 1;
        }
    }

    fn encoder_name(&self, name: Option<&str>, task: Task) -> Result<String> {
        let view = self.view();
        let found = view.offer.as_ref().and_then(|offer| match name {
            Some(_) => offer.find(name),
            None => offer.models.iter().find(|model| model.task() == task),
        });
        match found {
            Some(model) if model.task() == task => Ok(model.name.clone()),
            // Its task is not known before its files are here.
            Some(model) if !model.problem.is_empty() => Err(ApiError::unavailable(&model.problem, "")),
            Some(model) => Err(wrong_task(&model.name, model.task())),
            None if name.is_some() && view.offer.is_some() => Err(view.not_offered()),
            None => Err(ApiError::BadRequest(
                "this server has no model for that; give `spillway serve` one with --model".into(),
            )),
        }
    }

    fn encoder_channel(&self, name: &str) -> Result<SecureChannel> {
        let address =
            self.view().offer.as_ref().and_then(|it| Some(it.find(Some(name))?.workers.first()?.address.clone()));
        let address = address
            .ok_or_else(|| ApiError::unavailable(format!("`{name}` is not loaded"), "send the request again"))?;
        let mut channels = self.encoders.channels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, channel)) = channels.get(name).filter(|(known, _)| *known == address) {
            return Ok(channel.clone());
        }
        let channel = self.config.security.channel(&address).map_err(|error| ApiError::Internal(error.to_string()))?;
        channels.insert(name.into(), (address, channel.clone()));
        Ok(channel)
    }
}
