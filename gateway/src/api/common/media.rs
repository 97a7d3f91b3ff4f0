//! Where the image in a part of a message comes from, and fetching it from a host that `--allowed-media-domains` names.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use serde_json::Value;

use super::fields::Fields;
use crate::chat::{Attachment, ImageSource, MAX_IMAGE_BYTES, MAX_IMAGES, Model};
use crate::config::AllowedHost;
use crate::error::{ApiError, Result};

/// For all the URLs of a request together.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const PARALLEL_FETCHES: usize = 4;
const MAX_REDIRECTS: usize = 5;

/// Chat completions and Responses have a URL in `image_url`, and Anthropic has a `source`. A tool may pass on MCP's `data`.
pub fn source(part: &mut Fields) -> ImageSource {
    let mut holder = part.take("image_url").or_else(|| part.take("source")).unwrap_or_default();
    let mut take = |name| holder.get_mut(name).map(Value::take);
    match (take("data").or_else(|| part.take("data")), take("url").unwrap_or(holder)) {
        (Some(Value::String(data)), _) => ImageSource::Base64(data),
        (_, Value::String(mut url)) if url.starts_with("data:") => match url.find(";base64,") {
            Some(at) => ImageSource::Base64(url.split_off(at + ";base64,".len())),
            None => ImageSource::Unreadable("has a data URL that is not in base64".into()),
        },
        (_, Value::String(url)) => ImageSource::Url(url),
        _ => ImageSource::Unreadable("has neither a URL nor data, and this server stores no files".into()),
    }
}

/// How much of a body is such data, which has a limit of its own.
pub fn image_bytes(value: &Value) -> usize {
    let of_field = |(key, field): (&String, &Value)| match field.as_str() {
        Some(data) if matches!(key.as_str(), "url" | "image_url") && data.starts_with("data:") => data.len(),
        Some(data) if key == "data" && (value["type"] == "base64" || value["type"] == "image") => data.len(),
        _ => image_bytes(field),
    };
    match value {
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        Value::Array(items) => items.iter().map(image_bytes).sum(),
        _ => 0,
    }
}

fn is_allowed(url: &Url, allowed: &[AllowedHost]) -> bool {
    let host = url.host_str().filter(|_| matches!(url.scheme(), "http" | "https"));
    host.is_some_and(|host| allowed.iter().any(|allowed| allowed.covers(host.trim_end_matches('.'))))
}

/// Replaces URLs by their files, or by why there are none. It blocks, and so belongs on a thread that may.
pub fn fetch(images: &mut [Attachment], model: &Model, allowed: &[AllowedHost]) -> Result<()> {
    let mut wanted = Vec::new();
    for source in images.iter_mut().map(|image| &mut image.source).filter(|_| model.images.is_some()) {
        let ImageSource::Url(url) = source else { continue };
        match Url::parse(url).ok().filter(|url| is_allowed(url, allowed)) {
            Some(url) => wanted.push((url, source)),
            None => {
                let why = "is not at a host that --allowed-media-domains names; send the file in base64";
                *source = ImageSource::Unreadable(why.into());
            }
        }
    }
    if wanted.is_empty() {
        return Ok(());
    }
    let allowed = allowed.to_vec();
    let redirects = Policy::custom(move |hop| match (is_allowed(hop.url(), &allowed), hop.previous().len()) {
        (false, _) => hop.error("it redirects to a host that --allowed-media-domains does not name"),
        (true, ..=MAX_REDIRECTS) => hop.follow(),
        (true, _) => hop.error("it redirects too often"),
    });
    let client = Client::builder().user_agent("spillway").redirect(redirects).build();
    let client = client.map_err(|error| ApiError::Internal(format!("cannot fetch images: {error}")))?;
    let (room, deadline) = (std::cell::Cell::new(MAX_IMAGE_BYTES), tokio::time::Instant::now() + FETCH_TIMEOUT);
    let download = async |url: Url| -> reqwest::Result<Option<Vec<u8>>> {
        let (mut response, mut file) = (client.get(url).send().await?.error_for_status()?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            room.set(room.get().saturating_sub(chunk.len()));
            if room.get() == 0 {
                return Ok(None);
            }
            file.extend_from_slice(&chunk);
        }
        Ok(Some(file))
    };
    let fetches = stream::iter(wanted).take(MAX_IMAGES).map(async |(url, source)| {
        let failed = |why: &dyn std::fmt::Display| ImageSource::Unreadable(format!("cannot be fetched: {why}"));
        *source = match tokio::time::timeout_at(deadline, download(url)).await {
            Ok(Ok(file)) => ImageSource::File(file.unwrap_or_default()),
            Ok(Err(error)) => {
                let error: &dyn std::error::Error = &error.without_url();
                failed(&std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error))
            }
            Err(_) => failed(&format_args!("it took over {} seconds", FETCH_TIMEOUT.as_secs())),
        };
    });
    tokio::runtime::Handle::current().block_on(fetches.buffer_unordered(PARALLEL_FETCHES).count());
    if room.get() == 0 { Err(ApiError::ImagesTooLarge { limit: MAX_IMAGE_BYTES }) } else { Ok(()) }
}
