//! What gateways send, and how their requests end.

use std::hash::BuildHasher;

use spillway_proto::{self as proto, Finish, FinishReason, GenerateRequest};

use super::State;
use crate::{
    core::{Event, Failure, RequestId, Submission},
    rpc::{
        catalog::ResolveError,
        client::{Client, Reader},
        overview::Overview,
        request,
    },
};

impl State {
    pub fn submit(&mut self, call: GenerateRequest) -> (RequestId, Reader) {
        self.last_request += 1;
        let id = self.last_request;
        let GenerateRequest { request, resumed, model: name, metadata_digest } = call;
        let (mut client, reader) = Client::new(request.unwrap_or_default(), self.epoch);
        let fault = request::fault(&client.request).map(|fault| Finish::new(FinishReason::Invalid, fault));
        if let Some(finish) = fault.or_else(|| request::finished(&client.request)) {
            client.end(finish);
            return (id, reader);
        }
        match self.catalog.resolve(&name, &metadata_digest, resumed) {
            Err(ResolveError::Unknown) if !self.catalog.names.is_empty() => {
                let remedy = "start a worker with that --served-model-name".into();
                client.end(Finish { remedy, ..Finish::new(FinishReason::Unavailable, "no worker serves that model") });
            }
            Err(ResolveError::Unknown) => self.end(client, Failure::Unavailable),
            Err(ResolveError::Replaced) => self.end(client, Failure::Replaced),
            Ok(model) => {
                let entry = &self.catalog.models[&model];
                let (lengths, bytes) = (request::lengths(&client.request), request::bytes(&client.request));
                let prefixes = request::prefixes(&client.request, entry.page_tokens);
                let tenant = self.tenants.hash_one(&client.request.tenant);
                client.span.record("model", &entry.name);
                client.model = Some(model);
                self.clients.insert(id, client);
                self.handle(Event::Submit(Submission { id, model, tenant, lengths, prefixes, bytes, resumed }));
            }
        }
        (id, reader)
    }

    pub fn cancel(&mut self, id: RequestId) {
        let Some(client) = self.clients.remove(&id) else { return };
        client.model.into_iter().for_each(|model| self.handle(Event::Cancel(model, id)));
        client.cancel();
    }

    /// A reader that lags has its stream closed with no finish reason, so it submits the request again once it has
    /// caught up.
    pub(super) fn deliver(&mut self, id: RequestId, update: proto::Update, last: bool) -> Option<Event<proto::Update>> {
        let client = self.clients.get_mut(&id)?;
        let lags = client.lags();
        client.deliver(update);
        if !last && !lags {
            return None;
        }
        let client = self.clients.remove(&id).filter(|_| !last)?;
        tracing::info!(parent: &client.span, "a request is put off until its client has caught up");
        Some(Event::Cancel(client.model?, id))
    }

    pub(super) fn fail(&mut self, id: RequestId, failure: Failure) {
        if let Some(client) = self.clients.remove(&id) {
            self.end(client, failure);
        }
    }

    fn end(&self, client: Client, failure: Failure) {
        let finish = self.explain(&client, failure);
        if finish.reason() == FinishReason::Failed {
            tracing::error!(parent: &client.span, "a request failed: {}", finish.message);
        }
        if failure == Failure::Replaced { client.end_as_replaced(finish) } else { client.end(finish) }
    }

    fn explain(&self, client: &Client, failure: Failure) -> Finish {
        let health = || {
            let name = client.model.and_then(|model| self.catalog.models.get(&model)).map_or("", |model| &model.name);
            Overview { core: &self.core, registry: &self.registry, catalog: &self.catalog }.model_health(name)
        };
        let (reason, message, remedy) = match failure {
            Failure::QueueFull => {
                let queued = client.model.map_or(0, |model| self.core.stats(model).queued);
                let message = format!("the queue is full, with {queued} waiting");
                (FinishReason::QueueFull, message, "retry later, or raise --max-queued-requests".into())
            }
            Failure::TooLong { limit } => {
                let asked = request::lengths(&client.request).longest();
                let message =
                    format!("the prompt and max_tokens come to {asked} tokens, and the context holds {limit}");
                (FinishReason::TooLong, message, "shorten the prompt or lower max_tokens".into())
            }
            Failure::Unavailable => {
                let (_, reason, remedy) = health();
                (FinishReason::Unavailable, reason, remedy)
            }
            Failure::Replaced => (
                FinishReason::Unavailable,
                "the model was replaced by one with other weights, or another tokenizer, template or defaults".into(),
                "send the request again".into(),
            ),
            Failure::TimedOut => {
                let seconds = self.config.worker_wait.as_secs();
                let (_, mut reason, mut remedy) = health();
                let asked = request::lengths(&client.request).longest();
                let limit = client.model.map_or(0, |model| self.core.stats(model).max_model_len);
                if (1..asked).contains(&limit) {
                    reason = format!("it needs a context of {asked} tokens, and the longest is now {limit}");
                    remedy = "shorten the prompt or lower max_tokens, or give a worker more memory".into();
                }
                let colon = if reason.is_empty() { "" } else { ": " };
                let message = format!("no worker could take the request within {seconds} s{colon}{reason}");
                (FinishReason::Unavailable, message, remedy)
            }
            Failure::LostWorkers(count) => (
                FinishReason::Failed,
                format!("the request's worker was lost {count} times in a row, so the request may be what kills it"),
                "read the workers' logs".into(),
            ),
            Failure::OutOfOrder => (
                FinishReason::Failed,
                "a worker reported tokens out of order".into(),
                "run the same version of every role".into(),
            ),
        };
        Finish { remedy, ..Finish::new(reason, message) }
    }
}
