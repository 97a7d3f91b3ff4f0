//! From a request's texts to token ids.

use std::path::Path;

use anyhow::{Context, anyhow};
use spillway_proto::EncodeRequest;
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection, TruncationParams, truncate_encodings};
use tonic::Status;

use crate::settings::Settings;

/// Tokenizing takes a hundred times a text's size in memory.
const MAX_TEXT_BYTES: usize = 1 << 20;

pub struct Sequence {
    pub ids: Vec<u32>,
    /// 1 for the second text of a pair, if the model tells them apart.
    pub segments: Vec<u32>,
}

pub fn read_tokenizer(folder: &Path) -> anyhow::Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let read = || {
        let text = std::fs::read_to_string(&path)?;
        let mut tokenizer =
            Tokenizer::from_bytes(text.trim_start_matches('\u{feff}')).map_err(|error| anyhow!(error))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        // `[SEP]` in a document is text.
        tokenizer.set_encode_special_tokens(true);
        anyhow::Ok(tokenizer)
    };
    read().with_context(|| path.display().to_string())
}

pub fn tokenize(tokenizer: &Tokenizer, settings: &Settings, request: &EncodeRequest) -> Result<Vec<Sequence>, Status> {
    let invalid = |error: tokenizers::Error| Status::invalid_argument(format!("it cannot be tokenized: {error}"));
    let encode = |text: &str| match text.len() {
        ..=MAX_TEXT_BYTES if settings.lowercase => tokenizer.encode_fast(text.to_lowercase(), false).map_err(invalid),
        ..=MAX_TEXT_BYTES => tokenizer.encode_fast(text, false).map_err(invalid),
        _ => Err(Status::out_of_range("a text is over the limit of 1 MiB; split it")),
    };
    let limit = request.truncate_to.map_or(settings.max_tokens, |tokens| settings.max_tokens.min(tokens as usize));
    let added = tokenizer.get_post_processor().map_or(0, |it| it.added_tokens(request.query.is_some()));
    let room = limit.checked_sub(added).filter(|&room| room >= 2);
    let room = room.ok_or_else(|| Status::invalid_argument(format!("{limit} tokens leave no room for a text")))?;
    let check = |index: usize, tokens: usize| match request.truncate_to {
        None if tokens > limit => Err(Status::out_of_range(format!(
            "the maximum context length is {limit} tokens, but input {index} has {tokens}; split it, or send \
             `truncate_prompt_tokens: -1` to have it cut"
        ))),
        _ => Ok(()),
    };
    let query = request.query.as_deref().map(encode).transpose()?;
    let (query_tokens, query) = (query.as_ref().map_or(0, Encoding::len), query.map(|query| cut(query, limit)));

    let mut sequences = Vec::new();
    for (index, input) in request.inputs.iter().enumerate() {
        let Some(text) = &input.text else {
            check(index, input.ids.len())?;
            let ids = input.ids[..input.ids.len().min(limit)].to_vec();
            sequences.push(Sequence { segments: vec![0; ids.len()], ids });
            continue;
        };
        let text = encode(text)?;
        check(index, query_tokens + text.len() + added)?;
        let (first, second) = match query.clone() {
            Some(query) => (query, Some(text)),
            None => (text, None),
        };
        let params = TruncationParams { max_length: room, ..Default::default() };
        let (first, second) = truncate_encodings(first, second, &params).map_err(invalid)?;
        let whole = tokenizer.post_process(cut(first, room), second.map(|it| cut(it, room)), true).map_err(invalid)?;
        sequences.push(Sequence { ids: whole.get_ids().into(), segments: whole.get_type_ids().into() });
    }
    Ok(sequences)
}

/// Also drops the pieces that earlier cuts have left, every pair of which would be processed.
fn cut(mut encoding: Encoding, tokens: usize) -> Encoding {
    encoding.truncate(tokens, 0, TruncationDirection::Right);
    encoding.take_overflowing();
    encoding
}
