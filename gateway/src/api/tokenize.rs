//! Text to token ids and back. These routes need the model's metadata, but no worker.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use serde_json::{Value, json};

use super::common::cache_scope::CacheSalt;
use super::common::count_tokens::prompt_of;
use super::common::events::{Events, LazyArrays};
use super::common::fields::Fields;
use super::common::handler::with_fields;
use super::common::request::{check_ids, spell_out};
use super::common::{logprobs, on_demand, parameters, unsupported};
use super::openai;
use crate::chat::Conversation;
use crate::cluster::{Cluster, ServedModel, Tenant};
use crate::config::Config;
use crate::error::Result;
use crate::tokenizer::untokenizable;

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/tokenize", post(|State(cluster), Extension(tenant), body| convert(cluster, tenant, body, tokenize)))
        .route(
            "/detokenize",
            post(|State(cluster), Extension(tenant), body| convert(cluster, tenant, body, detokenize)),
        )
}

/// It gets the request's cache scope with the config.
type Work = fn(&mut Fields, ServedModel, (&Config, Vec<u8>), &mut LazyArrays) -> Result<Value>;

async fn convert(cluster: Arc<Cluster>, tenant: Tenant, body: Body, work: Work) -> Result<Response> {
    let (body, _lease) = on_demand::await_model(&cluster, &tenant, body, false).await?;
    with_fields(tenant, body, move |fields, tenant| {
        let served = cluster.view().last_served(parameters::model(fields)?.as_deref())?;
        let cache_scope = CacheSalt::read(fields)?.scope(&cluster.config, tenant);
        let (mut body, mut arrays) = (Events::default(), LazyArrays::default());
        body.json_with(&work(fields, served, (&cluster.config, cache_scope), &mut arrays)?, &arrays);
        Ok(body.into_json_response())
    })
    .await
}

fn tokenize(
    fields: &mut Fields,
    ServedModel { model, context }: ServedModel,
    (config, cache_scope): (&Config, Vec<u8>),
    arrays: &mut LazyArrays,
) -> Result<Value> {
    let tokens = if fields.peek("messages").is_some() {
        prompt_of(Conversation { cache_scope, ..openai::conversation(fields)? }, &model, config)?
    } else {
        let add_special = fields.boolean("add_special_tokens")?.unwrap_or(true);
        model
            .vocabulary
            .encode(&fields.required_string("prompt")?, add_special)
            .map_err(|error| untokenizable("prompt", error))?
    };
    unsupported::refuse(fields)?;
    let (count, tokens) = (tokens.len(), Arc::new(tokens));
    let label = move |&id: &u32| logprobs::label(&model, id).into();
    let names = fields.flag("return_token_strs")?.then(|| arrays.add(tokens.clone(), label));
    let tokens = arrays.add(tokens, |&id| id.into());
    Ok(json!({"count": count, "max_model_len": context, "tokens": tokens, "token_strs": names}))
}

fn detokenize(
    fields: &mut Fields,
    ServedModel { model, .. }: ServedModel,
    _: (&Config, Vec<u8>),
    _: &mut LazyArrays,
) -> Result<Value> {
    fields.require("tokens")?;
    let ids = fields.read("tokens", "an array of token ids", parameters::token_ids)?.unwrap_or_default();
    check_ids(&model, "tokens", &ids)?;
    Ok(json!({"prompt": spell_out(&model, &ids).text}))
}
