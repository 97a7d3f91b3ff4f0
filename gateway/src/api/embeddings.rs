//! `/v1/embeddings` in OpenAI's shape, and `/v1/rerank` in the shape that vLLM and llama.cpp share.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use spillway_proto::{EncodeRequest, EncoderInput, Task};

use super::common::fields::{Fields, read_body};
use super::common::handler::SMALL_BODY_BYTES;
use super::common::parameters;
use super::common::quota::Quota;
use crate::cluster::{Cluster, RequestTracker};
use crate::error::Result;
use crate::offload::offload;

/// As OpenAI's.
const MAX_INPUTS: usize = 2048;
/// Other servers' fields that change the result, with the values that do not.
const UNSUPPORTED: [(&str, &[&str]); 8] = [
    ("messages", &[]),
    ("normalize", &[]),
    ("use_activation", &[]),
    ("embd_normalize", &[]),
    ("max_tokens_per_doc", &[]),
    ("add_special_tokens", &["true"]),
    ("embed_dtype", &["\"float32\""]),
    ("truncation_side", &["\"right\""]),
];

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new().route("/v1/embeddings", post(embeddings)).route("/v1/rerank", post(rerank))
}

async fn embeddings(State(cluster): State<Arc<Cluster>>, tracker: RequestTracker, body: Body) -> Result<Response> {
    let parse = |fields: &mut Fields| {
        let inputs = fields.read("input", "a text, token ids, or an array of either", inputs)?.unwrap_or_default();
        let (dimensions, format) =
            (fields.count("dimensions", 1..=1 << 20)?, fields.word("encoding_format", &["float", "base64"])?);
        Ok((EncodeRequest { dimensions, ..request(fields, "input", inputs)? }, format == Some("base64")))
    };
    respond(&cluster, &tracker, body, Task::Embed, parse, |is_base64, values, count| {
        let embedding = |values: &[f32]| match is_base64 {
            true => {
                json!(BASE64_STANDARD.encode(Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes())))).to_string()
            }
            // As `Value`s they would be widened, and take twice the digits.
            false => serde_json::to_string(values).unwrap_or_default(),
        };
        let entry =
            |(index, values)| format!(r#"{{"object":"embedding","index":{index},"embedding":{}}}"#, embedding(values));
        format!(r#""data":[{}]"#, Vec::from_iter(values.chunks(values.len() / count).enumerate().map(entry)).join(","))
    })
    .await
}

async fn rerank(State(cluster): State<Arc<Cluster>>, tracker: RequestTracker, body: Body) -> Result<Response> {
    let parse = |fields: &mut Fields| {
        let query = Some(fields.required_string("query")?);
        let text_of = |document: &Value| Some(document.as_str().or(document["text"].as_str())?.to_owned());
        let texts =
            fields.read("documents", "an array of texts", |all| all.as_array()?.iter().map(text_of).collect())?;
        let texts: Vec<String> = texts.unwrap_or_default();
        let top_n = fields.count("top_n", 0..=i64::MAX)?.filter(|&count| count > 0);
        let shown = fields.boolean("return_documents")?.unwrap_or(true).then(|| texts.clone());
        Ok((
            EncodeRequest { query, ..request(fields, "documents", texts.into_iter().map(text).collect())? },
            (top_n, shown),
        ))
    };
    respond(&cluster, &tracker, body, Task::Rerank, parse, |(top_n, shown), scores, count| {
        let mut order = Vec::from_iter(0..count);
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let result = |index: usize| {
            let mut result = json!({"index": index, "relevance_score": scores[index]});
            if let Some(texts) = &shown {
                result["document"] = json!({"text": texts[index]});
            }
            result
        };
        let results: Value = order.into_iter().take(top_n.map_or(count, |top| top as usize)).map(result).collect();
        format!(r#""results":{results}"#)
    })
    .await
}

/// `write` gets what `parse` has kept, the values and the number of inputs. It gives the reply's own member, as JSON.
async fn respond<Options: Send + 'static>(
    cluster: &Cluster,
    tracker: &RequestTracker,
    body: Body,
    task: Task,
    parse: fn(&mut Fields) -> Result<(EncodeRequest, Options)>,
    write: fn(Options, &[f32], usize) -> String,
) -> Result<Response> {
    let work = async {
        // The body is kept, so that its share of the room for uploads stands for the request while that waits.
        let body = read_body(body).await?;
        let (bytes, permit) = (body.clone(), Quota::of(tracker.tenant()).admit(body.len()).await?);
        let read = move || Fields::parse(&bytes).and_then(|mut it| Ok((parameters::model(&mut it)?, parse(&mut it)?)));
        let (name, (request, options)) = permit.run(body.len() > SMALL_BODY_BYTES, read).await??;
        drop(permit);
        let count = request.inputs.len();
        let (model, reply) = cluster.encode(tracker, (name.as_deref(), task), request).await?;
        let usage = json!({"prompt_tokens": reply.tokens, "total_tokens": reply.tokens});
        let head = json!({"id": tracker.reply_id(), "object": "list", "model": model, "usage": usage}).to_string();
        let json = offload(count > 1, move || {
            format!("{},{}}}", &head[..head.len() - 1], write(options, &reply.values, count))
        });
        Ok(([(CONTENT_TYPE, "application/json")], json.await?).into_response())
    };
    work.await.inspect_err(|error| tracker.fail(error))
}

fn text(text: String) -> EncoderInput {
    EncoderInput { text: Some(text), ids: Vec::new() }
}

fn inputs(given: &Value) -> Option<Vec<EncoderInput>> {
    let one = |input: &Value| match input.as_str() {
        Some(own) => Some(text(own.into())),
        None => parameters::token_ids(input).filter(|ids| !ids.is_empty()).map(|ids| EncoderInput { text: None, ids }),
    };
    one(given).map(|input| vec![input]).or_else(|| given.as_array()?.iter().map(one).collect())
}

fn request(fields: &mut Fields, name: &str, inputs: Vec<EncoderInput>) -> Result<EncodeRequest> {
    if !(1..=MAX_INPUTS).contains(&inputs.len()) {
        return Err(fields.invalid(name, format!("must have from 1 to {MAX_INPUTS} entries")));
    }
    fields.refuse(&UNSUPPORTED)?;
    let limit = |given: &Value| if given == -1 { Some(u32::MAX) } else { given.as_u64()?.try_into().ok() };
    let truncate_to =
        fields.read("truncate_prompt_tokens", "a number of tokens, or -1 for the model's limit", limit)?;
    Ok(EncodeRequest { inputs, truncate_to, ..Default::default() })
}
