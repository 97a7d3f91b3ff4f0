//! The images of `--image`, as parts of a message.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use spillway_gateway::MAX_IMAGE_BYTES;

pub fn part(path: &Path) -> Result<Value> {
    let mut file = Vec::new();
    let read = File::open(path).and_then(|opened| opened.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut file));
    read.with_context(|| format!("cannot read the image {path:?}"))?;
    ensure!(file.len() <= MAX_IMAGE_BYTES, "{path:?} is larger than {} MiB", MAX_IMAGE_BYTES >> 20);
    let media_type = spillway_image::media_type(&file).map_err(|why| anyhow!("{path:?} {why}"))?;
    Ok(
        json!({"type": "image_url", "image_url": {"url": format!("data:{media_type};base64,{}", STANDARD.encode(file))}}),
    )
}
