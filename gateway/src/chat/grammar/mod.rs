//! The building blocks of grammars, in llguidance's dialect of Lark.

mod bare_keys;
mod conditions;
mod elements;
mod keywords;
mod members;
pub mod recursion;
pub mod regular;
mod rules;
mod tags;

pub use self::bare_keys::bare_key_arguments;
pub use self::elements::{ITEM, element_arguments};
pub use self::rules::{Dialect, Rules, Strictness, arguments_schema, literal};
pub use self::tags::{ArgumentTags, tagged_arguments};
