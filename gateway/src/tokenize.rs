//! Text to token ids and back. These routes need the model's card, but no worker.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use crate::chat::Conversation;
use crate::cluster::{Cluster, Served};
use crate::error::Result;
use crate::exchange::{find_model, with_fields};
use crate::fields::Fields;
use crate::guard::Tenant;
use crate::model::Model;
use crate::output::{Events, LazyArrays};
use crate::request::{check_ids, spell_out, untokenizable};
use crate::{openai, parameters, unsupported};

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new()
        .route("/tokenize", post(|State(cluster), Extension(tenant), body| convert(cluster, tenant, body, tokenize)))
        .route(
            "/detokenize",
            post(|State(cluster), Extension(tenant), body| convert(cluster, tenant, body, detokenize)),
        )
}

async fn convert(
    cluster: Arc<Cluster>,
    tenant: Tenant,
    body: Body,
    work: fn(&mut Fields, Served, &mut LazyArrays) -> Result<Value>,
) -> Result<Response> {
    with_fields(tenant, body, move |fields| {
        let served = cluster.view().last_served(parameters::model(fields)?.as_deref())?;
        let (mut body, mut arrays) = (Events::default(), LazyArrays::default());
        body.json_with(&work(fields, served, &mut arrays)?, &arrays);
        Ok(body.into_json_response())
    })
    .await
}

fn tokenize(fields: &mut Fields, Served { model, context }: Served, arrays: &mut LazyArrays) -> Result<Value> {
    let tokens = if fields.peek("messages").is_some() {
        prompt_of(openai::conversation(fields)?, &model)?
    } else {
        let marks = fields.boolean("add_special_tokens")?.unwrap_or(true);
        model.vocabulary.encode(&fields.required_string("prompt")?, marks).map_err(untokenizable)?
    };
    unsupported::refuse(fields)?;
    let (count, tokens) = (tokens.len(), Arc::new(tokens));
    let label = move |&id: &u32| openai::label(&model, id).into();
    let names = fields.flag("return_token_strs")?.then(|| arrays.add(tokens.clone(), label));
    let tokens = arrays.add(tokens, |&id| id.into());
    Ok(json!({"count": count, "max_model_len": context, "tokens": tokens, "token_strs": names}))
}

fn detokenize(fields: &mut Fields, Served { model, .. }: Served, _: &mut LazyArrays) -> Result<Value> {
    fields.require("tokens")?;
    let ids = fields.read("tokens", "an array of token ids", openai::token_ids)?.unwrap_or_default();
    check_ids(&model, "tokens", &ids)?;
    Ok(json!({"prompt": spell_out(&model, &ids).text}))
}

/// Answers the agents' routes that count the tokens of a prompt, with the count added to `reply`.
pub async fn count(
    cluster: Arc<Cluster>,
    tenant: Tenant,
    body: Body,
    parse: fn(&mut Fields) -> Result<Conversation>,
    mut reply: Value,
) -> Result<Json<Value>> {
    let count = with_fields(tenant, body, move |fields| {
        let conversation = parse(fields)?;
        unsupported::refuse(fields)?;
        let served = find_model(parameters::model(fields)?.as_deref(), true, |name| cluster.view().last_served(name))?;
        Ok(prompt_of(conversation, &served.model)?.len())
    });
    reply["input_tokens"] = count.await?.into();
    Ok(Json(reply))
}

/// However long it is: a caller counts in order to learn how much to cut.
fn prompt_of(conversation: Conversation, model: &Arc<Model>) -> Result<Vec<u32>> {
    Ok(conversation.prepare(model, u32::MAX, None)?.tokens)
}
