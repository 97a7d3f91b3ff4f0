//! Counts the tokens of a conversation's prompt.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use serde_json::Value;

use super::cache_scope::CacheSalt;
use super::fields::Fields;
use super::handler::{find_model, with_fields};
use super::{media, on_demand, parameters, unsupported};
use crate::chat::{Conversation, Model};
use crate::cluster::{Cluster, Tenant};
use crate::config::Config;
use crate::error::Result;

/// Answers the agents' routes that count the tokens of a prompt, with the count added to `reply`.
pub async fn count(
    cluster: Arc<Cluster>,
    tenant: Tenant,
    body: Body,
    parse: fn(&mut Fields) -> Result<Conversation>,
    mut reply: Value,
) -> Result<Json<Value>> {
    let (body, _lease) = on_demand::await_model(&cluster, &tenant, body, true).await?;
    let count = with_fields(tenant, body, move |fields, tenant| {
        let conversation = parse(fields)?;
        let cache_scope = CacheSalt::read(fields)?.scope(&cluster.config, tenant);
        unsupported::refuse(fields)?;
        let served = find_model(parameters::model(fields)?.as_deref(), true, |name| cluster.view().last_served(name))?;
        Ok(prompt_of(Conversation { cache_scope, ..conversation }, &served.model, &cluster.config)?.len())
    });
    reply["input_tokens"] = count.await?.into();
    Ok(Json(reply))
}

/// However long it is: a caller counts in order to learn how much to cut.
pub fn prompt_of(mut conversation: Conversation, model: &Arc<Model>, config: &Config) -> Result<Vec<u32>> {
    media::fetch(&mut conversation.images, model, &config.allowed_media_domains)?;
    Ok(conversation.prepare(model, u32::MAX, None)?.tokens)
}
