//! The building blocks of grammars, in llguidance's dialect of Lark.

mod conditions;
mod keywords;
pub mod recursion;
pub mod regular;
mod rules;
mod tags;

pub use self::rules::{Dialect, Rules, Strictness, arguments_schema, literal};
pub use self::tags::{ArgumentTags, tagged_arguments};
