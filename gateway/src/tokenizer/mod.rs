//! Text to token ids and back, with the `tokenizers` library.

mod cache;
mod detokenizer;
mod round_trip;
mod stop;
mod vocabulary;
mod windows;

pub use cache::TokenCache;
pub use detokenizer::Detokenizer;
pub use round_trip::round_trip;
pub use stop::StopStrings;
pub use vocabulary::{LengthLimit, Vocabulary, untokenizable};
pub use windows::{Span, encode_in_windows};
