//! Text to token ids and back.

mod detokenizer;
mod long_words;
mod round_trip;
mod stop;
mod vocabulary;
mod words;

pub use detokenizer::Detokenizer;
pub use round_trip::round_trip;
pub use stop::StopStrings;
pub use vocabulary::Vocabulary;
