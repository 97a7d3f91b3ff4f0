//! Text to token ids and back.

mod detokenizer;
mod long_words;
mod round_trip;
mod stop;
mod template;
mod tojson;
mod vocabulary;
pub mod words;

pub use detokenizer::Detokenizer;
pub use round_trip::round_trip;
pub use stop::StopStrings;
pub use template::ChatTemplate;
pub use tojson::python_json;
pub use vocabulary::Vocabulary;
