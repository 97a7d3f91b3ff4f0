//! Special-token injection guard: keeps a client's text from becoming control tokens, with which it could end a turn
//! and forge the next.
//!
//! It is an allowlist. A sentinel is put before each control token in the template's source, and a prompt's tokenizer
//! knows control tokens only with it. The sentinel is a noncharacter, and is escaped in all that a client sends. So it
//! does not matter what the template or a normalizer makes of a client's text, or puts next to it.
//!
//! A special token that is a plain word gets no sentinel, which would change the template's own names and comparisons.
//! It is broken up in a client's text instead, until the added tokens have been found.

use std::collections::{BTreeSet, HashSet};
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};
use serde_json::{Value, json};
use spillway_grammar::is_markup;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{AddedToken, AddedVocabulary, Tokenizer};

use super::template::ChatTemplate;
use crate::error::{ApiError, Result};
use crate::tokenizer::{LengthLimit, Span, TokenCache, Vocabulary, encode_in_windows};

const TRUSTED: &str = "\u{fdd0}";
const ESCAPE: &str = "\u{fdd1}";
/// What stands for each of those two where a client wrote it.
const ESCAPES: [(&str, &str); 2] = [(ESCAPE, "\u{fdd1}\u{fdd2}"), (TRUSTED, "\u{fdd1}\u{fdd3}")];

const WORD_BREAK: &str = "\u{fdd1}\u{fdd4}";
/// The keys by which templates find the parts of messages and tools.
const FIELDS: &str = "role content reasoning_content tool_calls tool_call_id id type function name arguments \
                      description parameters properties required";

/// A model's control tokens: the special ones, and added ones that are markup, such as `<think>`.
pub struct ControlTokens {
    /// Sorted by spelling, and in the order of the finder's patterns.
    tokens: Vec<AddedToken>,
    ids: HashSet<u32>,
    finder: AhoCorasick,
    words: AhoCorasick,
    /// The tokenizer's added tokens, with the sentinel in each control token's spelling.
    marked: AddedVocabulary,
    template: OnceLock<Result<ChatTemplate>>,
    cache: TokenCache,
}

impl ControlTokens {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        Self::build(tokenizer).map_err(|error| error.to_string())
    }

    fn build(tokenizer: &Tokenizer) -> tokenizers::Result<Self> {
        let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        added.sort_by(|(_, a), (_, b)| a.content.cmp(&b.content));
        let (mut tokens, mut ids) = (Vec::new(), HashSet::new());
        let mut words = Vec::new();
        for (id, token) in added.iter_mut().filter(|(_, token)| is_markup(&token.content, token.special)) {
            if is_word(&token.content) {
                // One letter cannot be broken up.
                if token.content.len() == 1 {
                    continue;
                }
                words.push(token.content.clone());
            } else {
                tokens.push(token.clone());
                token.content.insert_str(0, TRUSTED);
            }
            ids.insert(*id);
        }
        // An added token takes the id that the model has for its spelling.
        let spellings = added.iter().map(|(id, token)| (token.content.clone(), *id)).collect();
        let model = WordLevel::builder().vocab(spellings).build()?;
        let mut marked = AddedVocabulary::new();
        marked.add_tokens(added.into_iter().map(|(_, token)| token), &model, tokenizer.get_normalizer())?;
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .start_kind(StartKind::Both)
            .build(tokens.iter().map(|t| &t.content))?;
        let words = AhoCorasick::builder().ascii_case_insensitive(true).build(words)?;
        Ok(Self { tokens, ids, finder, words, marked, template: OnceLock::new(), cache: TokenCache::default() })
    }

    /// Marks the control tokens in a text that is not a client's.
    pub fn trust(&self, text: &str) -> String {
        insert(text, self.starts(text), |_| TRUSTED.into())
    }

    /// As [`Self::escape`], but for the role, which is one of a few known words.
    pub fn escape_message(&self, message: &mut Value) {
        let role = message["role"].take();
        self.escape(message);
        message["role"] = role;
    }

    /// Makes plain text of every string in a client's value, keys included.
    pub fn escape(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.escape_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item)),
            Value::Object(fields) => {
                for (mut key, mut value) in std::mem::take(fields) {
                    if key != "type" || value != "function" {
                        self.escape(&mut value);
                    }
                    if self.words.patterns_len() == 0 || !FIELDS.split(' ').any(|field| field == key) {
                        self.escape_text(&mut key);
                    }
                    fields.insert(key, value);
                }
            }
            _ => {}
        }
    }

    fn escape_text(&self, text: &mut String) {
        for (plain, written) in ESCAPES {
            if text.contains(plain) {
                *text = text.replace(plain, written);
            }
        }
        if self.words.patterns_len() > 0 {
            let sites: BTreeSet<_> = self.words.find_overlapping_iter(&*text).map(|word| word.start() + 1).collect();
            *text = insert(text, sites, |_| WORD_BREAK.into());
        }
    }

    /// The model's template, with its own control tokens marked.
    pub fn template(&self, plain: &ChatTemplate) -> Result<&ChatTemplate> {
        let compile = || {
            let sites: BTreeSet<_> = self.starts(plain.source()).chain(self.assembled_tokens(plain)).collect();
            let source = insert(plain.source(), sites, |_| TRUSTED.into());
            plain.with_source(&source, |token| self.trust(token)).map_err(|error| {
                ApiError::BadRequest(format!("the chat template has a control token in its code: {error}"))
            })
        };
        self.template.get_or_init(compile).as_ref().map_err(Clone::clone)
    }

    /// How many special tokens the start of a rendered text has.
    pub fn count(&self, text: &str) -> usize {
        text.split(TRUSTED).skip(1).filter(|rest| self.at_start(rest).is_some_and(|token| token.special)).count()
    }

    /// Tokenizes what the marked template made of escaped text. A text far beyond `context` is refused.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        cache_scope: &[u8],
        context: u32,
    ) -> tokenizers::Result<Vec<u32>> {
        let limit = LengthLimit { context, text_bytes: text.len() };
        let (mut ids, mut start) = (Vec::new(), 0);
        for end in self.segment_ends(text) {
            let segment = &text[start..end];
            let encode = || {
                let mut own = Vec::new();
                let emit = |tokens: &[Span]| {
                    own.extend(tokens.iter().map(|token| token.id));
                    Ok(tokens.last().map_or(Ok(()), |last| limit.check(ids.len() + own.len(), start + last.end))?)
                };
                encode_in_windows(segment, |window| self.encode_window(vocabulary, window), emit).map(|()| own)
            };
            let own = self.cache.get_or_encode(cache_scope, segment, encode)?;
            ids.extend_from_slice(&own);
            limit.check(ids.len(), end)?;
            start = end;
        }
        Ok(ids)
    }

    /// Cuts before each control token that is matched whatever precedes it, so that no cut changes an id.
    fn segment_ends(&self, text: &str) -> impl Iterator<Item = usize> {
        let is_cut = |&at: &usize| {
            let token = self.at_start(&text[at + TRUSTED.len()..]);
            at > 0 && token.is_some_and(|token| !token.lstrip && !token.single_word && !token.normalized)
        };
        text.match_indices(TRUSTED).map(|(at, _)| at).filter(is_cut).chain([text.len()])
    }

    fn encode_window(&self, vocabulary: &Vocabulary, text: &str) -> tokenizers::Result<Vec<Span>> {
        let mut parts = self.marked.extract_and_normalize(vocabulary.tokenizer().get_normalizer(), text);
        parts.normalize(|part| {
            for (plain, written) in [("", TRUSTED), ("", WORD_BREAK), ESCAPES[1], ESCAPES[0]] {
                if part.get().contains(written) {
                    part.replace(written, plain)?;
                }
            }
            Ok(())
        })?;
        vocabulary.encode_parts(parts, &self.ids)
    }

    fn starts(&self, text: &str) -> impl Iterator<Item = usize> {
        self.finder.find_iter(text).map(|found| found.start())
    }

    fn at_start(&self, text: &str) -> Option<&AddedToken> {
        let found = self.finder.find(Input::new(text).anchored(Anchored::Yes))?;
        self.tokens.get(found.pattern().as_usize())
    }

    /// Where the source begins a control token that it puts together, as in `'<|' + role + '|>'`. Such a place looks
    /// like `'<' + key + '>'`, which a client fills. It is told apart by giving a token in harmless conversations.
    fn assembled_tokens(&self, template: &ChatTemplate) -> BTreeSet<usize> {
        let source = template.source();
        let sites = source.char_indices().map(|(at, _)| at).filter(|&at| self.begins_fragment(source, at));
        let numbered = insert(source, sites, |at| format!("{TRUSTED}{at}{ESCAPE}"));
        let Ok(probe) = template.with_source(&numbered, str::to_owned) else { return BTreeSet::new() };
        let mut found = BTreeSet::new();
        for text in render_samples(&probe) {
            let numbers = text.split(TRUSTED).filter_map(|rest| rest.split_once(ESCAPE));
            let tokens = numbers.filter(|(_, rest)| self.at_start(rest).is_some());
            found.extend(tokens.filter_map(|(at, _)| at.parse::<usize>().ok()));
        }
        found
    }

    /// Whether the start of a control token stands here, and runs up to a quote or a placeholder.
    fn begins_fragment(&self, source: &str, at: usize) -> bool {
        let rest = &source[at..];
        let mut starts = rest.char_indices().map(|(end, letter)| (&rest[..end], letter));
        let ended = starts.find(|&(start, next)| "'\"{%".contains(next) || !self.begins_token(start));
        let Some((fragment, _)) = ended else { return false };
        let is_subscript = fragment == "[" && !source[..at].ends_with(['\'', '"']);
        !fragment.is_empty() && !is_subscript && self.begins_token(fragment)
    }

    fn begins_token(&self, start: &str) -> bool {
        let next = self.tokens.partition_point(|token| token.content.as_str() <= start);
        self.tokens.get(next).is_some_and(|token| token.content.starts_with(start))
    }
}

fn is_word(token: &str) -> bool {
    token.chars().all(|c| c.is_ascii_alphanumeric() || c.is_ascii_whitespace() || c == '_')
}

fn insert(text: &str, sites: impl IntoIterator<Item = usize>, sentinel: impl Fn(usize) -> String) -> String {
    let (mut marked, mut done) = (String::new(), 0);
    for at in sites {
        marked.extend([&text[done..at], &sentinel(at)]);
        done = at;
    }
    marked + &text[done..]
}

/// Those that the template takes of some conversations with every role, with and without tools and reasoning.
fn render_samples(template: &ChatTemplate) -> Vec<String> {
    let [system, user] = ["system", "user"].map(|role| json!({"role": role, "content": "zq"}));
    let answer = json!({"role": "assistant", "content": "zq", "reasoning_content": "zq"});
    let call = json!({"id": "zqzqzqzqz", "type": "function", "function": {"name": "zq", "arguments": {"zq": "zq"}}});
    let calling = json!({"role": "assistant", "content": "", "reasoning_content": "zq", "tool_calls": [call]});
    let result = json!({"role": "tool", "content": "zq", "name": "zq", "tool_call_id": "zqzqzqzqz"});
    let schema = json!({"type": "object", "properties": {"zq": {"type": "string", "description": "zq"}}});
    let tools = json!([{"type": "function", "function": {"name": "zq", "description": "zq", "parameters": schema}}]);
    let conversations =
        [json!([system, user]), json!([user, answer]), json!([user, answer, user]), json!([user, calling, result])];
    let settings = [
        json!({"enable_thinking": false}),
        json!({"enable_thinking": true, "tools": tools}),
        json!({"add_generation_prompt": false}),
    ];
    let mut texts = Vec::new();
    for messages in conversations.iter().filter_map(Value::as_array) {
        let variables = settings.iter().filter_map(Value::as_object);
        texts.extend(variables.filter_map(|variables| template.render(messages, variables).ok()));
    }
    texts
}

/// The text without its sentinels.
pub fn without_sentinels(text: &str) -> String {
    text.replace(TRUSTED, "").replace(WORD_BREAK, "")
}
