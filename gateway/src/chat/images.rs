//! A conversation's images: from what a client attached, through the chat template, to runs of placeholder tokens.
//!
//! Messages are text until the template gets them, with a mark in each image's place.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use spillway_image::{Layout, Preprocessor, Size};
use spillway_proto::Image;

use super::history::{content, role};
use super::{Model, Notices};
use crate::error::{ApiError, Result};
use crate::offload::check_cancelled;
use crate::tokenizer::{Vocabulary, untokenizable};

/// In one request.
pub const MAX_IMAGES: usize = 100;
pub const MAX_IMAGE_BYTES: usize = 32 << 20;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Stands on both sides of an image's number. It is random, so no client's text has it.
static MARK: LazyLock<String> = LazyLock::new(|| format!("\u{fdd5}{}\u{fdd5}", fastrand::u64(..)));

#[derive(Debug, Clone, PartialEq)]
pub enum ImageSource {
    Base64(String),
    Url(String),
    /// What a URL gave.
    File(Vec<u8>),
    /// Completes a sentence about the part.
    Unreadable(String),
}

/// An image as a client sent it.
#[derive(Debug, Clone, PartialEq)]
pub struct Attachment {
    pub source: ImageSource,
    /// The part's `type`, and its place in the request.
    pub kind: String,
    pub param: String,
    /// It is in the user's newest message, where a fault is an error. In history, a note takes its place.
    pub newest: bool,
    /// What its protocol has put between it and the parts beside it. A note needs that, and an image does not.
    pub separator: &'static str,
}

/// How a model takes images.
pub struct ImageSupport {
    preprocessor: Preprocessor,
    placeholder: u32,
}

impl ImageSupport {
    /// From the model's metadata.
    pub fn new(preprocessor: &str, vocabulary: &Vocabulary) -> Result<Option<Self>, String> {
        if preprocessor.is_empty() {
            return Ok(None);
        }
        let preprocessor: Preprocessor = serde_json::from_str(preprocessor)
            .map_err(|error| format!("the model's image preprocessor is unknown to this gateway: {error}"))?;
        let placeholder = vocabulary.tokenizer().token_to_id(preprocessor.resizing.placeholder());
        Ok(Some(Self {
            preprocessor,
            placeholder: placeholder.ok_or("the model's tokenizer has no token for images")?,
        }))
    }

    fn layout(&self, image: &Image) -> Layout {
        self.preprocessor.layout(Size { width: image.width as usize, height: image.height as usize })
    }
}

/// What stands in a message's text for the attachment with this index.
pub fn mark(index: usize) -> String {
    format!("{0}{index}{0}", *MARK)
}

/// A text in pieces, each with the index of the image that follows it.
fn pieces(text: &str) -> impl Iterator<Item = (&str, Option<usize>)> {
    let mut parts = text.split(&**MARK);
    std::iter::from_fn(move || Some((parts.next()?, parts.next().and_then(|index| index.parse().ok()))))
}

impl Attachment {
    fn file(&mut self) -> Result<Vec<u8>, String> {
        match &mut self.source {
            ImageSource::File(file) => Ok(std::mem::take(file)),
            // Some encoders wrap their lines.
            ImageSource::Base64(text) => BASE64
                .decode(if text.contains('\n') { text.replace(['\r', '\n'], "") } else { std::mem::take(text) })
                .map_err(|error| format!("is not valid base64: {error}")),
            ImageSource::Url(_) => Err("is a URL, and this server fetches none; send the file in base64".into()),
            ImageSource::Unreadable(why) => Err(why.clone()),
        }
    }
}

/// The images that the model will get, by the index of their marks.
#[derive(Default)]
pub struct Images(Vec<Option<Image>>);

impl Images {
    /// Reads the header of each image in the messages, and puts notes in place of those that the model cannot take.
    pub fn read(
        mut attached: Vec<Attachment>,
        messages: &mut [Value],
        model: &Model,
        notices: &mut Notices,
    ) -> Result<Self> {
        let (mut images, mut count, mut bytes) = (vec![None; attached.len()], 0, 0);
        // The note, if there is to be one.
        let mut read = |attachment: &mut Attachment, index: usize, is_input: bool| {
            if model.images.is_none() && attachment.newest {
                let problem = "must be text; this model is served without a vision tower, so images are not supported";
                return Err(ApiError::parameter(format!("{}.type", attachment.param), problem));
            }
            if model.images.is_none() || !is_input {
                return Ok(Some(notices.omit(&attachment.kind)));
            }
            check_cancelled()?;
            let file = attachment.file();
            (count, bytes) = (count + 1, bytes + file.as_ref().map_or(0, Vec::len));
            if count > MAX_IMAGES {
                return Err(ApiError::parameter(
                    &attachment.param,
                    format!("is beyond the {MAX_IMAGES} images that a request may have"),
                ));
            }
            if bytes > MAX_IMAGE_BYTES {
                return Err(ApiError::ImagesTooLarge { limit: MAX_IMAGE_BYTES });
            }
            match file.and_then(|file| Ok((spillway_image::measure(&file).map_err(|why| why.to_string())?, file))) {
                Ok((Size { width, height }, file)) => {
                    let (digest, width, height) = (Sha256::digest(&file).to_vec(), width as u32, height as u32);
                    images[index] = Some(Image { file: file.into(), digest, width, height, tile_starts: Vec::new() });
                    Ok(None)
                }
                Err(why) if attachment.newest => Err(ApiError::parameter(&attachment.param, why)),
                Err(why) => {
                    notices.add(format!("an image that {why} was replaced by a note"));
                    Ok(Some(format!("[image omitted: it {why}]")))
                }
            }
        };
        for message in messages {
            let is_input = matches!(role(message), "user" | "tool");
            for field in ["content", "reasoning_content"] {
                let Some(text) = message[field].as_str().filter(|text| text.contains(&**MARK)) else { continue };
                let (mut kept, mut separator) = (String::new(), "");
                for (text, index) in pieces(text) {
                    let text = text.strip_prefix(separator).unwrap_or(text);
                    let Some(index) = index else {
                        kept += text;
                        break;
                    };
                    let note = read(&mut attached[index], index, is_input && field == "content")?;
                    separator = if note.is_none() { attached[index].separator } else { "" };
                    kept.extend([text.strip_suffix(separator).unwrap_or(text), &note.unwrap_or_else(|| mark(index))]);
                }
                message[field] = kept.into();
            }
        }
        Ok(Self(images))
    }

    /// Gives messages the form that the template takes, and returns their images in order. A user's become parts, which
    /// every such template writes in its own way. Few know of a tool's, so those get the model's markup.
    pub fn place(&self, messages: &mut [Value], model: &Model) -> Vec<Image> {
        let (Some(support), mut placed) = (&model.images, Vec::new()) else { return Vec::new() };
        for message in messages.iter_mut().filter(|message| content(message).contains(&**MARK)) {
            let markup = model.control_tokens.trust(support.preprocessor.resizing.markup());
            let (mut parts, mut whole) = (Vec::new(), String::new());
            for (text, index) in pieces(content(message)) {
                let image = index.and_then(|index| self.0.get(index)?.clone());
                parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
                parts.extend(image.is_some().then(|| json!({"type": "image"})));
                whole.extend([text, if image.is_some() { &markup } else { "" }]);
                placed.extend(image);
            }
            message["content"] = if role(message) == "user" { parts.into() } else { whole.into() };
        }
        placed
    }
}

/// Puts each image's tokens in place of the template's placeholder, and moves the reuse `points` along. `param` names
/// the messages.
pub fn expand(
    tokens: Vec<u32>,
    points: &mut [u32],
    images: &mut [Image],
    model: &Model,
    param: &str,
) -> Result<Vec<u32>> {
    let Some(support) = model.images.as_ref().filter(|_| !images.is_empty()) else { return Ok(tokens) };
    let (count, places) = (images.len(), tokens.iter().filter(|&&id| id == support.placeholder).count());
    if places != count {
        return Err(ApiError::parameter(
            param,
            format!("have {count} images, but the chat template has places for {places}"),
        ));
    }
    let mut expanded = Vec::new();
    let mut texts = tokens.split(|&id| id == support.placeholder);
    for (image, text) in images.iter_mut().zip(&mut texts) {
        expanded.extend(text);
        let (layout, start) = (support.layout(image), expanded.len());
        let ids = model.vocabulary.encode(&support.preprocessor.resizing.expansion(layout), false);
        for id in ids.map_err(|error| untokenizable(param, error))? {
            image.tile_starts.extend((id == support.placeholder).then_some(expanded.len() as u32));
            expanded.extend(std::iter::repeat_n(id, if id == support.placeholder { layout.tile_tokens() } else { 1 }));
        }
        let added = (expanded.len() - start - 1) as u32;
        points.iter_mut().filter(|point| **point as usize > start).for_each(|point| *point += added);
    }
    expanded.extend(texts.flatten());
    Ok(expanded)
}
