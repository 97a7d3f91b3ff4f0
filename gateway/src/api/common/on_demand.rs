//! What a request does while its model is not loaded.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::timeout;

use super::error::openai_error_body;
use super::events::Events;
use super::fields::read_body;
use super::handler::{event_stream, is_hosted, with_fields};
use super::parameters;
use crate::cluster::{Admission, Cluster, Lease, RequestTracker, Tenant, Waiting, wrong_task};
use crate::error::{ApiError, Result};

/// A comment, which every client of server-sent events skips.
const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// With `hosted_names`, a name such as `claude-*` that is not on offer stands for the default model.
async fn admit(cluster: &Cluster, name: Option<&str>, hosted_names: bool) -> Result<Admission> {
    cluster.await_offer().await;
    let name = name.filter(|name| !(hosted_names && is_hosted(name)) || cluster.offers(Some(name)));
    cluster.look_for(name).await;
    if let Some(model) = cluster.view().offer.as_ref().and_then(|it| it.find(name)).filter(|it| !it.generates()) {
        return Err(wrong_task(&model.name, model.task()));
    }
    cluster.admit(name)
}

/// Gives the request a lease on its model, or else returns its place in the queue for one.
pub async fn lease_or_queue(
    cluster: &Cluster,
    tracker: &RequestTracker,
    name: Option<&str>,
    hosted_names: bool,
) -> Result<Option<Waiting>> {
    if tracker.has_lease() {
        return Ok(None);
    }
    match admit(cluster, name, hosted_names).await? {
        Admission::Now(lease) => tracker.hold(lease),
        Admission::Later(waiting) => return Ok(Some(waiting)),
    }
    Ok(None)
}

/// Waits for the model, and then runs `respond`. A stream that has waited for a keep-alive's interval begins, and from
/// then on a failure is an event and not a status.
pub async fn respond_once_loaded(
    cluster: Arc<Cluster>,
    tracker: RequestTracker,
    waiting: Waiting,
    streamed: bool,
    respond: BoxFuture<'static, Result<Response>>,
) -> Result<Response> {
    let interval = cluster.config.stream_keep_alive;
    let mut response = async move {
        let lease = cluster.await_lease(waiting).await.inspect_err(|error| tracker.fail(error))?;
        tracker.hold(Some(lease));
        respond.await.inspect_err(|error| tracker.fail(error))
    }
    .boxed();
    if !streamed {
        return response.await;
    }
    if let Ok(response) = timeout(interval, &mut response).await {
        return response;
    }
    let rest = stream::unfold(Some(response), move |response| async move {
        let mut response = response?;
        Some(match timeout(interval, &mut response).await {
            Err(_) => (Body::from(KEEP_ALIVE), Some(response)),
            Ok(Ok(response)) => (response.into_body(), None),
            Ok(Err(error)) => (error_event(&error), None),
        })
    });
    let bodies = stream::iter([Body::from(KEEP_ALIVE)]).chain(rest);
    Ok(event_stream(Body::from_stream(bodies.flat_map(Body::into_data_stream))))
}

/// An event on which the official clients of all three protocols raise.
fn error_event(error: &ApiError) -> Body {
    let (mut event, mut events) = (openai_error_body(error), Events::default());
    event["type"] = "error".into();
    for name in ["code", "message", "param"] {
        event[name] = event["error"][name].clone();
    }
    events.typed(&event);
    Body::from_stream(events.into_stream())
}

/// For the routes that need only a model's tokenizer: gives the body back once the model that it names is loaded.
pub async fn await_model(
    cluster: &Cluster,
    tenant: &Tenant,
    body: Body,
    hosted_names: bool,
) -> Result<(Body, Option<Lease>)> {
    cluster.await_offer().await;
    if cluster.view().offer_on_demand().is_none() {
        return Ok((body, None));
    }
    let bytes = read_body(body).await?;
    let name = with_fields(tenant.clone(), bytes.clone().into(), |fields, _| parameters::model(fields)).await?;
    let lease = match admit(cluster, name.as_deref(), hosted_names).await? {
        Admission::Now(lease) => lease,
        Admission::Later(waiting) => Some(cluster.await_lease(waiting).await?),
    };
    Ok((bytes.into(), lease))
}
