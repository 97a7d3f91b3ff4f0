//! Image files, and how a vision model's preprocessor cuts them into tiles.
//!
//! A gateway reads only a file's header, from which it knows the image's tokens. A worker decodes the file, and only if
//! it has neither the image's KV pages nor its rows.

mod file;
mod pixels;
mod preprocessor;

pub use file::{Error, MAX_PIXELS, Size, measure, media_type};
pub use pixels::Pixels;
pub use preprocessor::{Layout, Preprocessor, Resizing};
