//! The bytes of a reply. Long arrays are serialized only as the client reads them: as JSON values, log-probabilities
//! take a hundred times the memory of the tokens that they are made from.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

const CHUNK_BYTES: usize = 32 << 10;

/// Begins the string that stands for a lazy array. It is random and never sent, so no client's text has it.
static PLACEHOLDER: LazyLock<String> = LazyLock::new(|| format!("{:032x}", fastrand::u128(..)));

#[derive(Clone)]
struct LazyArray {
    length: usize,
    element: Arc<dyn Fn(usize) -> Value + Send + Sync>,
}

/// The arrays that placeholders in a JSON value stand for.
#[derive(Default)]
pub struct LazyArrays(Vec<LazyArray>);

impl LazyArrays {
    /// The placeholder of an array with an element for each item.
    pub fn add<T: Send + Sync + 'static>(
        &mut self,
        items: Arc<Vec<T>>,
        element: impl Fn(&T) -> Value + Send + Sync + 'static,
    ) -> Value {
        if items.is_empty() {
            return Value::Array(Vec::new());
        }
        self.0.push(LazyArray { length: items.len(), element: Arc::new(move |index| element(&items[index])) });
        format!("{}{}", *PLACEHOLDER, self.0.len() - 1).into()
    }
}

enum Segment {
    Text(String),
    /// The elements from this one on.
    Elements(LazyArray, usize),
}

/// Server-sent events, or a whole body, ready to go out. It iterates over its chunks.
#[derive(Default)]
pub struct Events(VecDeque<Segment>);

impl Events {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn raw(&mut self, text: &str) -> &mut Self {
        match self.0.back_mut() {
            Some(Segment::Text(last)) => last.push_str(text),
            _ => self.0.push_back(Segment::Text(text.into())),
        }
        self
    }

    /// JSON has no line break in it, so it cannot end an event.
    pub fn json(&mut self, value: &Value) -> &mut Self {
        self.json_with(value, &LazyArrays::default())
    }

    pub fn json_with(&mut self, value: &Value, arrays: &LazyArrays) -> &mut Self {
        let json = serde_json::to_string(value).expect("a value has a JSON form");
        if arrays.0.is_empty() {
            return self.raw(&json);
        }
        let opening = format!("\"{}", *PLACEHOLDER);
        let mut rest = json.as_str();
        while let Some((before, after)) = rest.split_once(&opening) {
            let (index, after) = after.split_once('"').expect("a placeholder is a string");
            let array = arrays.0[index.parse::<usize>().expect("a placeholder ends in a number")].clone();
            self.raw(before).raw("[").0.push_back(Segment::Elements(array, 0));
            self.raw("]");
            rest = after;
        }
        self.raw(rest)
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: &Value) {
        self.typed_with(data, &LazyArrays::default());
    }

    pub fn typed_with(&mut self, data: &Value, arrays: &LazyArrays) {
        let name = data["type"].as_str().unwrap_or_default();
        self.raw("event: ").raw(name).raw("\ndata: ").json_with(data, arrays).raw("\n\n");
    }

    /// Other tasks get the thread between chunks.
    pub fn into_stream(self) -> impl Stream<Item = Result<String, Infallible>> + Send {
        stream::iter(self.enumerate()).then(async |(index, chunk)| {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            Ok(chunk)
        })
    }

    /// A body of one chunk has a `Content-Length`.
    pub fn into_json_response(mut self) -> Response {
        let first = self.next().unwrap_or_default();
        let body = if self.is_empty() {
            Body::from(first)
        } else {
            Body::from_stream(stream::iter([Ok(first)]).chain(self.into_stream()))
        };
        ([(CONTENT_TYPE, "application/json")], body).into_response()
    }
}

impl Iterator for Events {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let mut chunk = String::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(segment) = self.0.pop_front()
        {
            match segment {
                Segment::Text(text) if chunk.is_empty() => chunk = text,
                Segment::Text(text) => chunk += &text,
                Segment::Elements(array, index) if index < array.length => {
                    chunk.extend([if index > 0 { "," } else { "" }, &(array.element)(index).to_string()]);
                    self.0.push_front(Segment::Elements(array, index + 1));
                }
                Segment::Elements(..) => {}
            }
        }
        (!chunk.is_empty()).then_some(chunk)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lazy_arrays_come_out_as_plain_ones_in_small_chunks() {
        let (mut arrays, mut events) = (LazyArrays::default(), Events::default());
        let lists = [Vec::new(), vec![7], (0..50_000).collect::<Vec<u32>>()];
        let lazy = lists.clone().map(|list| arrays.add(list.into(), |&number| number.into()));
        events.json_with(&json!({"all": lazy, "again": lazy[1]}), &arrays);
        let chunks: Vec<_> = events.collect();
        assert!(chunks.iter().all(|chunk| chunk.len() < 2 * CHUNK_BYTES));
        assert_eq!(chunks.concat(), json!({"all": lists, "again": [7]}).to_string());
    }
}
