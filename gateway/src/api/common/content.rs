//! A message's content as text, in any protocol. An image is set aside, and leaves a mark in the text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::fields::Fields;
use super::media;
use super::messages::BREAK;
use crate::chat::{Attachment, Notices, mark};
use crate::error::Result;

#[derive(Default)]
pub struct ContentReader {
    pub notices: Notices,
    pub images: Vec<Attachment>,
    /// It is in the user's newest message, where malformed content is refused. The rest is history, which
    /// the user cannot take back.
    pub newest: bool,
    /// A message's parts are joined with nothing between them, and not by [`BREAK`].
    pub runs_on: bool,
}

/// The place of the user's newest message.
pub fn newest_user(messages: &[Fields]) -> Option<usize> {
    messages.iter().rposition(|message| message.peek("role").is_some_and(|role| role == "user"))
}

impl ContentReader {
    /// The parts in the field `name`, each with its `type`. A string is one part of text.
    pub fn parts(&self, fields: &mut Fields, name: &str) -> Result<Vec<(String, Fields)>> {
        let typed = |fields: &Fields, place: &str, value| {
            let mut part = match value {
                Value::String(_) => fields.nested(place, Value::from_iter([("text", value)]))?,
                _ if self.newest || value["type"].is_string() || value["text"].is_string() => {
                    fields.nested(place, value)?
                }
                // Tools return all kinds of JSON.
                _ => fields.nested(place, json!({"text": value.to_string()}))?,
            };
            Ok((part.text("type").unwrap_or("text".into()), part))
        };
        match fields.take(name) {
            None if self.newest => Err(fields.invalid(name, "is missing")),
            None => Ok(Vec::new()),
            Some(Value::Array(parts)) => {
                parts.into_iter().zip(0..).map(|(part, n)| typed(fields, &format!("{name}[{n}]"), part)).collect()
            }
            Some(value) if value.is_string() || !self.newest => Ok(vec![typed(fields, name, value)?]),
            Some(_) => Err(fields.invalid(name, "must be a string or an array of text parts")),
        }
    }

    /// The text of each of [`Self::parts`].
    pub fn texts(&mut self, fields: &mut Fields, name: &str) -> Result<Vec<String>> {
        self.parts(fields, name)?.into_iter().map(|(kind, part)| self.text(&kind, part)).collect()
    }

    pub fn text(&mut self, kind: &str, mut part: Fields) -> Result<String> {
        let text = match kind {
            "text" | "input_text" | "output_text" if self.newest => Some(part.required_string("text")?),
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                Some(part.text("text").unwrap_or_default())
            }
            "image" | "image_url" | "input_image" => {
                let (source, param) = (media::source(&mut part), part.place().into());
                let separator = if self.runs_on { "" } else { BREAK };
                self.images.push(Attachment { source, kind: kind.into(), param, newest: self.newest, separator });
                Some(mark(self.images.len() - 1))
            }
            "refusal" => part.text("refusal"),
            "document" => {
                let body = self.document(part.object("source")?)?;
                body.map(|body| titled([part.text("title"), part.text("context")], body))
            }
            "search_result" => {
                let body = self.texts(&mut part, "content")?.join(BREAK);
                Some(titled([part.text("title"), part.text("source")], body))
            }
            "file" => text_file(&mut part.object("file")?),
            "input_file" => text_file(&mut part),
            _ => None,
        };
        text.map_or_else(|| self.unreadable(&part, "type", kind), Ok)
    }

    /// The note for content of this `kind`, or the complaint about the field `name`.
    pub fn unreadable(&mut self, fields: &Fields, name: &str, kind: &str) -> Result<String> {
        if self.newest && kind.contains("image") {
            return Err(fields.invalid(
                name,
                "is no way to send an image here; put it in a part of the content, as this API defines one",
            ));
        }
        Ok(self.notices.omit(kind))
    }

    fn document(&mut self, mut source: Fields) -> Result<Option<String>> {
        Ok(match source.text("type").as_deref() {
            Some("text") => source.text("data"),
            Some("content") => Some(self.texts(&mut source, "content")?.join(BREAK)),
            _ => None,
        })
    }
}

/// The file's name and text, if it comes as a `data:` URL of a text type.
fn text_file(file: &mut Fields) -> Option<String> {
    let url = file.text("file_data")?;
    let (_, data) = url.strip_prefix("data:text/")?.split_once(";base64,")?;
    let text = String::from_utf8(STANDARD.decode(data).ok()?).ok()?;
    Some(titled([file.text("filename")], text.trim_start_matches('\u{feff}').into()))
}

fn titled(titles: impl IntoIterator<Item = Option<String>>, body: String) -> String {
    titles.into_iter().flatten().chain([body]).collect::<Vec<_>>().join("\n")
}
