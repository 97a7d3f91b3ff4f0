//! Parses replies as CommonMark for the console, whose page may not turn text into HTML.
//!
//! Models write arithmetic, LaTeX and Windows paths outside code spans. Where CommonMark would take their characters
//! for markup, they are put back.

use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use axum::routing::post;
use axum::{Extension, Json, Router};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag};
use serde_json::{Value, json};

use super::common::handler::with_fields;
use crate::cluster::{Cluster, Tenant};
use crate::error::{ApiError, Result};

const MAX_BYTES: usize = 512 << 10;
/// Elements that lie deeper give their content to the one around them.
const MAX_DEPTH: usize = 24;
/// How far back the start of a Windows path is looked for.
const MAX_PATH: usize = 260;

pub fn routes() -> Router<Arc<Cluster>> {
    Router::new().route("/console/markdown", post(parse))
}

async fn parse(Extension(tenant): Extension<Tenant>, body: Body) -> Result<Json<Value>> {
    with_fields(tenant, body, |fields, _| match fields.required_string("text")? {
        text if text.len() > MAX_BYTES => Err(ApiError::BodyTooLarge { limit: MAX_BYTES }),
        text => Ok(Json(blocks(&text))),
    })
    .await
}

/// `blocks` has a node for each block at the top, and `starts` where its line starts, in UTF-16 units. A node is a
/// string, or has a `tag` and `children`.
fn blocks(source: &str) -> Value {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_MATH;
    let mut tree = Tree { source, open: Vec::new(), blocks: Vec::new(), columns: Vec::new(), text_end: 0 };
    let (mut starts, mut counted, mut units) = (Vec::new(), 0, 0);
    for (event, range) in Parser::new_ext(source, options).into_offset_iter() {
        if tree.open.is_empty() {
            let line = counted + source[counted..range.start].rfind('\n').map_or(0, |at| at + 1);
            units += source[counted..line].encode_utf16().count();
            counted = line;
            starts.push(units);
        }
        tree.take(event, range);
    }
    json!({"blocks": tree.blocks, "starts": starts})
}

struct Tree<'a> {
    source: &'a str,
    open: Vec<Open<'a>>,
    blocks: Vec<Value>,
    /// Of the latest table.
    columns: Vec<Alignment>,
    /// Where the latest text ended in the source.
    text_end: usize,
}

/// An element that has yet to end.
enum Open<'a> {
    Element(Value, Vec<Value>),
    /// It is no element after all, and this text follows its content. The number is where its parent is open.
    Literal(&'a str, usize),
}

impl<'a> Tree<'a> {
    fn take(&mut self, event: Event<'a>, range: Range<usize>) {
        let written = &self.source[range.clone()];
        match event {
            Event::Start(tag) => return self.start(tag, range),
            Event::End(_) => return self.end(),
            Event::Text(text) => {
                if self.has_lost_backslash(&range) {
                    self.text("\\");
                }
                self.text(&text);
            }
            Event::Code(text) => self.add(json!({"tag": "code", "children": [&*text]})),
            Event::InlineHtml(html) if ["<br>", "<br/>", "<br />"].contains(&&*html) => self.add(json!({"tag": "br"})),
            Event::Html(html) | Event::InlineHtml(html) => self.text(&html),
            Event::SoftBreak | Event::HardBreak => {
                self.text(if written.starts_with('\\') { "\\" } else { "" });
                self.add(json!({"tag": "br"}));
            }
            Event::Rule => self.add(json!({"tag": "hr"})),
            _ => self.text(written),
        }
        self.text_end = range.end;
    }

    fn start(&mut self, tag: Tag<'a>, range: Range<usize>) {
        let (written, parent) = (&self.source[range.clone()], self.parent().unwrap_or(0));
        let element = match self.literal_marks(&tag, range) {
            Some((opener, closer)) => {
                self.text(opener);
                return self.open.push(Open::Literal(closer, parent));
            }
            None if self.open.len() >= MAX_DEPTH => return self.open.push(Open::Literal("", parent)),
            None => self.element(tag, written),
        };
        self.open.push(Open::Element(element, Vec::new()));
    }

    fn element(&mut self, tag: Tag<'a>, written: &str) -> Value {
        let named = |name: &str| json!({"tag": name});
        match tag {
            // The page has the first two levels.
            Tag::Heading { level, .. } => named(&format!("h{}", 6.min(level as usize + 2))),
            Tag::BlockQuote(_) => named("blockquote"),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => json!({"tag": "pre", "language": info.split(' ').next()}),
            Tag::CodeBlock(_) => named("pre"),
            Tag::List(Some(start)) => json!({"tag": "ol", "start": start}),
            Tag::List(None) => named("ul"),
            Tag::Item => named("li"),
            Tag::Table(columns) => {
                self.columns = columns;
                named("table")
            }
            Tag::TableHead => json!({"tag": "tr", "head": true}),
            Tag::TableRow => named("tr"),
            Tag::TableCell => {
                let Some(Open::Element(row, cells)) = self.open.last() else { return named("td") };
                let align = match self.columns.get(cells.len()) {
                    Some(Alignment::Center) => Some("center"),
                    Some(Alignment::Right) => Some("right"),
                    _ => None,
                };
                json!({"tag": if row["head"] == true { "th" } else { "td" }, "align": align})
            }
            Tag::Emphasis => named("em"),
            Tag::Strong => named("strong"),
            Tag::Strikethrough => named("del"),
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => {
                json!({"tag": "a", "href": format!("mailto:{dest_url}"), "written": written})
            }
            // Fetching an image unasked would let a reply carry the conversation elsewhere.
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                json!({"tag": "a", "href": &*dest_url, "written": written})
            }
            _ => named("p"),
        }
    }

    /// The marks around an emphasis that is more likely `x**2 + y**2`, `{a}_i + {b}_j`, `__init__` or `1~2, 3~4`.
    fn literal_marks(&self, tag: &Tag<'_>, range: Range<usize>) -> Option<(&'a str, &'a str)> {
        let written = &self.source[range.clone()];
        let width = match tag {
            Tag::Emphasis => 1,
            Tag::Strong => 2,
            Tag::Strikethrough if !written.starts_with("~~") => return Some(("~", "~")),
            _ => return None,
        };
        let (mark, inside) = (written.get(..width)?, written.get(width..written.len().checked_sub(width)?)?);
        let is_operator =
            self.source[..range.start].ends_with(|c: char| c.is_ascii_alphanumeric() || ")]}^".contains(c));
        let is_dunder = mark == "__" && inside.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        (is_operator || is_dunder).then_some((mark, mark))
    }

    /// Whether a backslash before this text was taken for an escape, though it guards no markup or is part of a path.
    fn has_lost_backslash(&self, text: &Range<usize>) -> bool {
        let Some(before) = self.source[..text.start].strip_suffix('\\').filter(|_| self.text_end < text.start) else {
            return false;
        };
        let word = before.bytes().rev().take(MAX_PATH).take_while(|byte| !byte.is_ascii_whitespace()).count();
        let word = &self.source.as_bytes()[before.len() - word..text.start];
        let is_in_path = word.windows(2).any(|pair| pair == b":\\" || pair == b".\\" || pair == b"\\\\");
        let is_markup = self.source[text.start..].starts_with(['*', '_', '`', '|', '#', '~', '$', '<', '>']);
        is_in_path || !is_markup
    }

    fn end(&mut self) {
        match self.open.pop() {
            Some(Open::Element(mut element, children)) => {
                element["children"] = children.into();
                self.add(element);
            }
            Some(Open::Literal(closer, _)) => self.text(closer),
            None => {}
        }
    }

    fn parent(&self) -> Option<usize> {
        match self.open.last()? {
            Open::Element(..) => Some(self.open.len() - 1),
            Open::Literal(_, parent) => Some(*parent),
        }
    }

    fn children(&mut self) -> &mut Vec<Value> {
        match self.parent().map(|parent| &mut self.open[parent]) {
            Some(Open::Element(_, children)) => children,
            _ => &mut self.blocks,
        }
    }

    fn add(&mut self, node: Value) {
        self.children().push(node);
    }

    fn text(&mut self, text: &str) {
        match self.children().last_mut() {
            Some(Value::String(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.add(text.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn text_of(node: &Value) -> String {
        let children = node.as_array().or(node["children"].as_array()).into_iter().flatten();
        node.as_str().map_or_else(|| children.map(text_of).collect(), String::from)
    }

    #[test]
    fn what_is_not_meant_as_markup_keeps_every_character() {
        let texts = [
            "x**2 + y**2",
            "A*b*c and 2*3*4",
            "(a+b)**2 + y**2",
            "$$a*b$$ and $ *c* $5",
            r"\(x\) and \[\mathbf{x}_{i} \, \{y\}_{j} \\ z\]",
            r"C:\Users\me\.cache, D:\_build\*.rs and \\host\$share",
            "__init__ takes 1~2 or 3~4",
            "<b>a</b> <!-- b -->",
        ];
        for text in texts {
            assert_eq!(text_of(&blocks(text)["blocks"]), text.replace(" *c* ", " c "));
        }
        assert_eq!(text_of(&blocks(r"\*a\* **b**c 中**文** `\.`")["blocks"]), r"*a* bc 中文 \.");
    }

    #[test]
    fn a_block_starts_with_its_line_in_utf16_units() {
        assert_eq!(blocks("😀\r\n\r\n    code\n***\n  - a")["starts"], json!([0, 6, 15, 19]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn no_letter_is_lost(
            parts in prop::collection::vec(
                select(vec!["*", "**", "_", "~", "$", "\\", "\n", "\n\n", "> ", "- ", "# ", "    ", "\t", "|", "`", "<", " ", "a", "文"]),
                0..40,
            ),
        ) {
            let source = parts.concat();
            let parsed = blocks(&source);
            let letters = |text: &str| String::from_iter(text.chars().filter(|c| c.is_alphabetic()));
            // The words after a code fence, and cells beyond a table's head, are not shown.
            if !source.contains("```") && !source.contains("~~~") && !source.contains('|') {
                prop_assert_eq!(letters(&text_of(&parsed["blocks"])), letters(&source));
            }
            prop_assert_eq!(parsed["blocks"].as_array().map(Vec::len), parsed["starts"].as_array().map(Vec::len));
        }
    }
}
