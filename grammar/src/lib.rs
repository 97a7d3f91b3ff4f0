//! Grammars over a model's tokens, which the gateway checks and the worker enforces.

mod constraint;
mod quotes;
mod reasoning;
mod slow;
#[cfg(test)]
mod tests;
mod tokens;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, ParserFactory};

pub use constraint::Constraint;
pub use quotes::{CodeQuotes, Quote, QuoteEnd, Quotes};
pub use reasoning::{BlockState, ReasoningBlock};
pub use slow::SlowConstraint;
pub use tokens::{Backticks, TokenDecoder, is_markup};

/// The most bytes of Lark that are compiled.
pub const MAX_GRAMMAR_BYTES: usize = 512 << 10;

/// Earley items in one row. Each optional property that may come next takes four or five.
const MAX_ITEMS_IN_ROW: usize = 20_000;

/// llguidance recurses along chains of rules and references, which only the grammar's size bounds. Pages of the stack
/// that are not touched cost nothing.
const COMPILER_STACK_BYTES: usize = 512 << 20;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("grammars cannot be used with this model's tokenizer: {0}")]
    Tokenizer(String),
    #[error("the grammar cannot be compiled: {0}")]
    Grammar(String),
    #[error("the grammar does not allow token {0} here")]
    Rejected(u32),
    /// A budget ran out, or no token can carry the output on.
    #[error("the grammar cannot be followed further: {0}")]
    Stuck(String),
}

/// Compiles grammars for one tokenizer. Making it takes up to a second, so callers wait until they need it.
pub struct Grammars {
    factory: ParserFactory,
    /// A bit for each id, set if the tokenizer has it.
    known: Arc<SimpleVob>,
    backticks: Backticks,
}

impl Grammars {
    /// Masks cover the ids below `vocab_size`, and never allow one that the tokenizer lacks.
    pub fn new(tokenizer_json: &[u8], vocab_size: usize) -> Result<Self, Error> {
        let mut token_bytes = tokens::token_bytes(tokenizer_json, vocab_size).map_err(Error::Tokenizer)?;
        let known = SimpleVob::from_slice(&token_bytes.iter().map(|token| !token.is_empty()).collect::<Vec<_>>());
        let backticks = Backticks::among(&token_bytes);
        // Stop tokens differ between requests, so llguidance gets an end token of its own, beyond the vocabulary.
        token_bytes.push(tokens::special_bytes("<end of grammar>"));
        let factory = catch_unwind(AssertUnwindSafe(|| {
            let trie = TokTrie::from(&TokRxInfo::new(token_bytes.len() as u32, vocab_size as u32), &token_bytes);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&environment)
        }))
        .map_err(|error| Error::Tokenizer(cause(error)))?;
        Ok(Self { factory, known: Arc::new(known), backticks })
    }

    pub fn backticks(&self) -> &Backticks {
        &self.backticks
    }

    /// What the token adds to a text. Markup has a byte before its name that no text has.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.factory.tok_env().tok_trie().token(id)
    }

    fn is_byte_or_markup(&self, id: u32) -> bool {
        matches!(self.bytes(id), [_] | [TokTrie::SPECIAL_TOKEN_MARKER, ..])
    }

    /// `lark` is in llguidance's dialect. It can reach special tokens, and added ones in brackets such as `<think>`,
    /// only by naming them, as in `<[151667]>`.
    ///
    /// Each mask may take some 15 ms, and beyond that needs a [`SlowConstraint`].
    pub fn compile(&self, lark: &str, stop_ids: &[u32]) -> Result<Constraint, Error> {
        // Verbose errors would copy the output so far into logs.
        let limits =
            ParserLimits { max_items_in_row: MAX_ITEMS_IN_ROW, verbose_errors: false, ..ParserLimits::default() };
        self.compile_within(lark, stop_ids, limits)
    }

    fn compile_within(&self, lark: &str, stop_ids: &[u32], limits: ParserLimits) -> Result<Constraint, Error> {
        if lark.len() > MAX_GRAMMAR_BYTES {
            return Err(Error::Grammar(format!("it is larger than {MAX_GRAMMAR_BYTES} bytes")));
        }
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.into()));
        let (silent, capabilities) = (Logger::new(0, 0), InferenceCapabilities::default());
        let start = || {
            let mut parser = self.factory.create_parser_from_init_ext(grammar, silent, capabilities, limits)?;
            parser.start_without_prompt();
            Ok(parser)
        };
        let compile = || catch_unwind(AssertUnwindSafe(start));
        let parser = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(cause)?.join().map_err(|_| "its compiler failed")?.map_err(cause)
        });
        Ok(Constraint::new(parser.map_err(Error::Grammar)?, self.known.clone(), stop_ids))
    }
}

/// llguidance follows the cause with excerpts of the grammar or a backtrace.
fn cause(error: impl ToString) -> String {
    let error = error.to_string();
    let first = error.lines().next().unwrap_or_default();
    // A place in the grammar means nothing to whoever wrote the schema.
    let first = first.split_once("failed to compile JSON schema: ").map_or(first, |(_, cause)| cause);
    let of_regex = error.lines().find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    first.chars().take(400).chain(of_regex.chars().take(200)).collect()
}
